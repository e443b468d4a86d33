fn main() -> std::process::ExitCode {
    warmfs::main()
}
