//! Mountpoint for Amazon S3 is on crates.io only as a library. This mounts with it, for the benchmark.

use std::path::PathBuf;

use clap::Parser;
use mountpoint_s3_client::config::AddressingStyle;
use mountpoint_s3_client::user_agent::UserAgent;
use mountpoint_s3_fs::data_cache::{CacheLimit, DataCacheConfig, DiskDataCacheConfig};
use mountpoint_s3_fs::fs::{CacheConfig, TimeToLive};
use mountpoint_s3_fs::fuse::config::{FuseOptions, FuseSessionConfig, MountPoint};
use mountpoint_s3_fs::memory::{CandidateSize, PagedPool};
use mountpoint_s3_fs::s3::config::{ClientConfig, PartConfig, Region, TargetThroughputSetting};
use mountpoint_s3_fs::s3::{Bucket, Prefix, S3Path};
use mountpoint_s3_fs::{MountpointConfig, Runtime, S3FilesystemConfig, Superblock, SuperblockConfig};

const PART_BYTES: usize = 8 << 20;
const CACHE_BLOCK_BYTES: u64 = 1 << 20;
const MEMORY_BYTES: usize = 8 << 30;
const THREADS: usize = 16;

/// As for the real program. The switches are always on.
#[derive(Parser)]
struct Args {
    bucket: String,
    directory: PathBuf,
    #[arg(long)]
    prefix: String,
    #[arg(long)]
    endpoint_url: String,
    #[arg(long)]
    region: String,
    #[arg(long)]
    cache: PathBuf,
    #[arg(long)]
    max_cache_size: usize,
    #[arg(long)]
    maximum_throughput_gbps: f64,
    #[arg(long = "metadata-ttl", required = true, value_parser = ["indefinite"])]
    _metadata_ttl: String,
    #[arg(long = "foreground", required = true)]
    _foreground: bool,
    #[arg(long = "force-path-style", required = true)]
    _force_path_style: bool,
    #[arg(long = "allow-delete", required = true)]
    _allow_delete: bool,
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let blocks = [PART_BYTES, CACHE_BLOCK_BYTES as usize].map(CandidateSize::new);
    let pool = PagedPool::config().with_candidate_sizes(blocks).with_memory_limit(MEMORY_BYTES).build();
    let path = S3Path::new(Bucket::new(args.bucket)?, Prefix::new(&args.prefix)?);
    let client = ClientConfig {
        endpoint_url: Some(args.endpoint_url),
        region: Region::new_user_specified(args.region),
        addressing_style: AddressingStyle::Path,
        throughput_target: TargetThroughputSetting::User { gbps: args.maximum_throughput_gbps },
        part_config: PartConfig::with_part_size(PART_BYTES),
        user_agent: UserAgent::new(None),
        auth_config: Default::default(),
        tls_config: None,
        bind: None,
        expected_bucket_owner: None,
        dual_stack: false,
        requester_pays: false,
        transfer_acceleration: false,
    }
    .create_client(pool.clone(), Some(&path))?;

    let cache_config = CacheConfig::new(TimeToLive::Indefinite);
    let names = SuperblockConfig { cache_config: cache_config.clone(), s3_personality: Default::default() };
    let disk = DiskDataCacheConfig {
        cache_directory: args.cache,
        block_size: CACHE_BLOCK_BYTES,
        limit: CacheLimit::TotalSize { max_size: args.max_cache_size << 20 },
    };
    let mount = MountpointConfig::new(
        FuseSessionConfig::new(MountPoint::new(&args.directory)?, FuseOptions::default(), THREADS)?,
        S3FilesystemConfig { cache_config, allow_delete: true, ..Default::default() },
        DataCacheConfig { disk_cache_config: Some(disk), express_cache_config: None },
    )?;
    let (runtime, names) =
        (Runtime::new(client.event_loop_group()), Superblock::new(client.clone(), path, names));
    mount.create_fuse_session(names, client, runtime, pool)?.join()
}
