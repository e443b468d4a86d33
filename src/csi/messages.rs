//! The fields that the driver uses of CSI 1.x and of kubelet's plugin registration, by their numbers in those specs.

use std::collections::BTreeMap;

use prost::Message;

#[derive(Message)]
pub struct PluginInfo {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub vendor_version: String,
}

#[derive(Message)]
pub struct Probed {
    #[prost(message, tag = "1")]
    pub ready: Option<bool>,
}

#[derive(Message)]
pub struct NodeInfo {
    #[prost(string, tag = "1")]
    pub node_id: String,
}

#[derive(Message)]
pub struct NodeCapabilities {
    #[prost(message, repeated, tag = "1")]
    pub capabilities: Vec<NodeCapability>,
}

#[derive(Message)]
pub struct NodeCapability {
    /// A message whose first field is the type.
    #[prost(message, tag = "1")]
    pub rpc: Option<i32>,
}

pub const GET_VOLUME_STATS: i32 = 2;
pub const VOLUME_CONDITION: i32 = 4;
pub const VOLUME_MOUNT_GROUP: i32 = 6;

#[derive(Message)]
#[prost(skip_debug)]
pub struct Publish {
    #[prost(string, tag = "1")]
    pub volume_id: String,
    #[prost(string, tag = "4")]
    pub target_path: String,
    #[prost(message, tag = "5")]
    pub capability: Option<VolumeCapability>,
    #[prost(bool, tag = "6")]
    pub readonly: bool,
    #[prost(btree_map = "string, string", tag = "7")]
    pub secrets: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = "8")]
    pub context: BTreeMap<String, String>,
}

#[derive(Message)]
pub struct VolumeCapability {
    #[prost(message, tag = "1")]
    pub block: Option<()>,
    #[prost(message, tag = "2")]
    pub mount: Option<MountVolume>,
    /// A message whose first field is the mode.
    #[prost(message, tag = "3")]
    pub access_mode: Option<i32>,
}

pub const READER_ONLY_MODES: [i32; 2] = [2, 3];

#[derive(Message)]
pub struct MountVolume {
    #[prost(string, repeated, tag = "2")]
    pub flags: Vec<String>,
    #[prost(string, tag = "3")]
    pub group: String,
}

/// The request of both `NodeUnpublishVolume` and `NodeGetVolumeStats`.
#[derive(Message)]
pub struct VolumeAt {
    #[prost(string, tag = "1")]
    pub volume_id: String,
    #[prost(string, tag = "2")]
    pub path: String,
}

#[derive(Message)]
pub struct VolumeStats {
    #[prost(message, repeated, tag = "1")]
    pub usage: Vec<Usage>,
    #[prost(message, tag = "2")]
    pub condition: Option<Condition>,
}

#[derive(Message)]
pub struct Usage {
    #[prost(int64, tag = "1")]
    pub available: i64,
    #[prost(int64, tag = "2")]
    pub total: i64,
    #[prost(int64, tag = "3")]
    pub used: i64,
    #[prost(int32, tag = "4")]
    pub unit: i32,
}

pub const BYTES: i32 = 1;
pub const INODES: i32 = 2;

#[derive(Message)]
pub struct Condition {
    #[prost(bool, tag = "1")]
    pub abnormal: bool,
    #[prost(string, tag = "2")]
    pub message: String,
}

#[derive(Message)]
pub struct Registration {
    #[prost(string, tag = "1")]
    pub kind: String,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub endpoint: String,
    #[prost(string, repeated, tag = "4")]
    pub versions: Vec<String>,
}

#[derive(Message)]
pub struct RegistrationStatus {
    #[prost(bool, tag = "1")]
    pub is_registered: bool,
    #[prost(string, tag = "2")]
    pub error: String,
}
