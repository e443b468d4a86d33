//! Stands in for `fs` until that declares its interface.
pub struct Fs;
#[derive(Default, serde::Serialize, serde::Deserialize)]
pub struct MountStatus {}
pub struct Owed {
    pub files: u64,
    pub bytes: u64,
}
impl Fs {
    pub fn reader(&self) -> &std::sync::Arc<crate::read::Reader> {
        todo!()
    }
    pub fn status(&self) -> MountStatus {
        todo!()
    }
    pub fn owed(&self) -> Owed {
        todo!()
    }
    pub async fn sync(&self, _: &str) -> Result<(), String> {
        todo!()
    }
    pub fn unsynced(&self, _: &str) -> Option<String> {
        todo!()
    }
    pub async fn refresh(&self, _: &str) -> std::io::Result<()> {
        todo!()
    }
}
