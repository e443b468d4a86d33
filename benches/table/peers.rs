//! Other S3 mounts, each with its caches on and its metadata kept for long.

use std::path::PathBuf;
use std::process::Command;

use rig::{MIB, Process, Rig, TempDir, is_mounted, wait_until};

use crate::bench::{Bench, LOOPBACK, finish};
use crate::datasets::Dataset;

#[derive(Clone, Copy, PartialEq)]
pub enum Peer {
    Rclone,
    S3fs,
    Mountpoint,
    Juicefs,
}

/// What a peer's mount is for.
#[derive(Clone, Copy)]
pub enum Job<'a> {
    Read(&'a Dataset),
    /// With a cache of this many MiB.
    ReadThrough(&'a Dataset, usize),
    /// To this prefix.
    Write(&'a str),
}

/// Ends on drop, without waiting for uploads.
pub struct PeerMount {
    pub path: PathBuf,
    _daemon: Process,
    _point: TempDir,
}

impl Peer {
    pub const ALL: [Self; 4] = [Self::Rclone, Self::S3fs, Self::Mountpoint, Self::Juicefs];

    /// Its program, and its column.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Rclone => "rclone",
            Self::S3fs => "s3fs",
            Self::Mountpoint => "mount-s3",
            Self::Juicefs => "juicefs",
        }
    }

    pub fn is_installed(self) -> bool {
        let path = std::env::var_os("PATH").unwrap_or_default();
        std::env::split_paths(&path).any(|dir| dir.join(self.name()).is_file())
    }

    /// Does what comes before a mount and is not timed: JuiceFS reads only what was written through it.
    pub fn prepare(self, bench: &Bench, job: Job) {
        if self != Self::Juicefs {
            return;
        }
        let machine = bench.machine(LOOPBACK);
        bench.once("juicefs", || {
            let mut format = machine.program(self.name());
            format.args(["format", "--no-agent", "--storage=minio", "--trash-days=0"]);
            format.args([&juicefs_bucket(&machine), &juicefs_metadata(bench), "juicefs"]);
            finish(format);
        });
        let (Job::Read(dataset) | Job::ReadThrough(dataset, _)) = job else { return };
        bench.once(&format!("juicefs-{}", dataset.name), || {
            let mount = self.mount(bench, &machine, job);
            let mut copy = Command::new("cp");
            copy.arg("-rT").arg(&dataset.local).arg(&mount.path);
            finish(copy);
        });
    }

    pub fn mount(self, bench: &Bench, machine: &Rig, job: Job) -> PeerMount {
        let (prefix, cache_mib) = match job {
            Job::Read(dataset) => (dataset.name, 100_000),
            Job::ReadThrough(dataset, cache_mib) => (dataset.name, cache_mib),
            Job::Write(prefix) => (prefix, 100_000),
        };
        let (bucket, endpoint, point) = (&machine.bucket.name, machine.proxy.url(), TempDir::new());
        let (cache, writes) = (machine.dir("peer-cache"), matches!(job, Job::Write(_)));
        let mut command = machine.program(self.name());
        match self {
            Self::Rclone => {
                command.args([
                    "mount",
                    "--config=",
                    "--s3-provider=Minio",
                    "--s3-env-auth",
                    "--s3-no-check-bucket",
                ]);
                command.args(["--vfs-cache-mode=full", "--vfs-fast-fingerprint", "--use-server-modtime"]);
                command.args([
                    "--dir-cache-time=1000h",
                    "--attr-timeout=1000h",
                    "--no-checksum",
                    "--no-modtime",
                ]);
                command.args(["--vfs-write-back=100ms", "--transfers=64", "--s3-no-head"]);
                command.args(["--s3-upload-concurrency=16", "--s3-chunk-size=16M"]);
                command.arg(format!("--vfs-cache-max-size={cache_mib}M"));
                match job {
                    Job::Read(dataset) if dataset.bytes() / dataset.files.len() > 4 * MIB => {
                        command.args(["--vfs-read-chunk-streams=16", "--vfs-read-chunk-size=4M"]);
                    }
                    // It evicts only when it polls.
                    Job::ReadThrough(..) => _ = command.arg("--vfs-cache-poll-interval=1s"),
                    _ => {}
                }
                command.args(["--s3-endpoint", &endpoint, "--cache-dir"]).arg(cache);
                command.arg(format!(":s3:{bucket}/{prefix}"));
            }
            Self::S3fs => {
                command.args([
                    "-f",
                    "-o",
                    "use_path_request_style,compat_dir,parallel_count=16,multipart_size=16",
                ]);
                command.args(["-o", "max_stat_cache_size=1000000,stat_cache_expire=3600000"]);
                // By default it refuses to mount unless a tenth of the disk is free.
                command.args(["-o", "free_space_ratio=0"]);
                command.args(["-o", &format!("url={endpoint},use_cache={}", cache.display())]);
                // It refuses to mount a prefix that holds nothing yet.
                command.arg(bucket);
            }
            Self::Mountpoint => {
                command.args(["--foreground", "--force-path-style", "--metadata-ttl=indefinite"]);
                // Without a throughput it would ask the instance's metadata service.
                command.args(["--allow-delete", "--maximum-throughput-gbps=10"]);
                command.args(["--endpoint-url", &endpoint, "--region", &machine.bucket.endpoint.region]);
                command.arg(format!("--max-cache-size={cache_mib}")).arg("--cache").arg(cache);
                command.arg(format!("--prefix={prefix}/")).arg(bucket);
            }
            Self::Juicefs => {
                command.args(["mount", "--no-agent", "--no-usage-report", "--backup-meta=0"]);
                command.args(["--attr-cache=86400", "--entry-cache=86400", "--dir-entry-cache=86400"]);
                command.args(["--open-cache=86400", &juicefs_bucket(machine)]);
                command.args(writes.then_some("--writeback"));
                command.arg(format!("--cache-size={cache_mib}")).arg("--cache-dir").arg(cache);
                command.arg(juicefs_metadata(bench));
            }
        }
        command.arg(&*point);
        let daemon = Process::spawn(command);
        wait_until("a peer to mount", || is_mounted(&*point) || !daemon.is_running());
        assert!(daemon.is_running(), "{}", daemon.wait());
        let path = match self {
            Self::S3fs | Self::Juicefs => point.join(prefix),
            Self::Rclone | Self::Mountpoint => point.to_path_buf(),
        };
        std::fs::create_dir_all(&path).expect("a directory in the peer's mount");
        PeerMount { path, _daemon: daemon, _point: point }
    }
}

fn juicefs_bucket(machine: &Rig) -> String {
    format!("--bucket={}/{}", machine.proxy.url(), machine.bucket.name)
}

fn juicefs_metadata(bench: &Bench) -> String {
    format!("sqlite3://{}", bench.dir.join("juicefs.db").display())
}
