//! `warmfs batch`.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::ensure;

use super::Usage;
use super::selection::List;
use crate::control::{Client, ClientError, MountEntry, MountTable};
use crate::ops::batch::{self, Names};

#[derive(clap::Args)]
pub struct Args {
    /// A directory or a file in a mount
    path: PathBuf,
    /// Send only these files below PATH, one name a line, in their order; - is standard input
    #[arg(long, value_name = "FILE")]
    from_list: Option<PathBuf>,
    /// Print the totals as JSON on standard error
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if io::stdout().is_terminal() {
        return Err(Usage::of("batch writes a tar stream; pipe it or redirect it").into());
    }
    let table = MountTable::read()?;
    let path = table.resolve(&args.path)?;
    // An empty stream from a mount point with nothing mounted would pass for an empty dataset.
    let is_mounted = table.holding(&path).is_some_and(MountEntry::is_warmfs)
        || Client::connect(&path).is_ok()
        || !table.warmfs_below(&path).is_empty();
    ensure!(is_mounted, ClientError::NotMounted(path));

    let (base, names): (&Path, Names) = match (&args.from_list, path.parent().zip(path.file_name())) {
        (Some(list), _) => {
            (&path, Box::new(List::open(list, &args.path)?.map(|name| name.map(PathBuf::from))))
        }
        (None, Some((dir, name))) if !path.is_dir() => (dir, Box::new(std::iter::once(Ok(name.into())))),
        (None, _) => (&path, batch::names_below(&path)),
    };
    // `Stdout` would look for line ends in every write.
    let out = BufWriter::with_capacity(1 << 20, File::from(io::stdout().as_fd().try_clone_to_owned()?));
    match super::block_on(batch::send(base, names, out))? {
        Ok(sent) if args.json => writeln!(io::stderr(), "{}", serde_json::to_string(&sent)?)?,
        Ok(_) => {}
        Err(error)
            if error.downcast_ref().is_some_and(|e: &io::Error| e.kind() == io::ErrorKind::BrokenPipe) =>
        {
            return Ok(ExitCode::FAILURE);
        }
        Err(error) => return Err(error),
    }
    Ok(ExitCode::SUCCESS)
}
