//! Stands in for `fs`, `fuse` and `write` until they declare their interfaces.
use crate::cache::Cache;
use crate::config::{Location, Options};
use std::sync::Arc;
pub struct Fs;
#[derive(Default, serde::Serialize, serde::Deserialize)]
pub struct MountStatus {}
pub struct Owed {
    pub files: u64,
    pub bytes: u64,
    pub open_files: u64,
}
#[derive(Debug, thiserror::Error, serde::Serialize)]
#[error("")]
pub struct Stub;
impl Stub {
    pub fn is_read_only(&self) -> bool {
        todo!()
    }
    pub fn is_unreachable(&self) -> bool {
        todo!()
    }
    pub fn is_whole(&self) -> bool {
        todo!()
    }
}
impl Fs {
    pub async fn open(_: &Location, _: &Options, _: Arc<Cache>) -> Result<Arc<Self>, Stub> {
        todo!()
    }
    pub fn reader(&self) -> &Arc<crate::read::Reader> {
        todo!()
    }
    pub fn index(&self) -> &Arc<crate::index::Index> {
        todo!()
    }
    pub fn status(&self) -> MountStatus {
        todo!()
    }
    pub fn owed(&self) -> Owed {
        todo!()
    }
    pub async fn sync(&self, _: &str) -> Result<(), Stub> {
        todo!()
    }
    pub async fn close(&self) -> Result<(), Stub> {
        todo!()
    }
    pub fn unsynced(&self, _: &str) -> Option<Stub> {
        todo!()
    }
    pub async fn refresh(&self, _: &str) -> std::io::Result<()> {
        todo!()
    }
}
pub enum Target {
    Path(std::path::PathBuf),
    Fd(std::os::fd::OwnedFd),
}
pub struct Mount;
impl Mount {
    pub fn start(_: Arc<Fs>, _: Target, _: &Options) -> std::io::Result<Self> {
        todo!()
    }
    pub async fn ended(&self) {
        todo!()
    }
}
pub fn abandoned(_: &std::path::Path, _: &str) -> std::io::Result<Vec<String>> {
    todo!()
}
pub async fn recover(_: &Options) -> Result<Stub, Stub> {
    todo!()
}
