//! What a pod asks for, checked. Whoever can make a pod can write an inline volume, so none of it is trusted.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::identity::{Credentials, Identity, PROFILE, secret};
use super::messages::{Publish, READER_ONLY_MODES};
use super::records::digest;
use crate::config::{Location, MountPlan, Scheme, Settings};

/// The options that a volume may set. None names a file on the node, or affects another volume.
const ALLOWED: &str = "ro rw overlay uid gid file_mode dir_mode allow_other fast_path endpoint region path_style \
    anonymous requester_pays max_requests read_limit upload_limit timeout consistency metadata_ttl index allow_pending \
    revision archives verify prefetch readahead fsync commit_markers commit_pointers live_files live_interval \
    checkpoint_dirs writers storage_class sse sse_kms_key upload_checksum attributes hedge copy_limit";
const ATTRIBUTES: [&str; 3] = ["source", "options", "roleArn"];

/// All that a mount is made from, but for the credentials themselves.
#[derive(Clone, Serialize, Deserialize)]
pub struct Volume {
    pub source: String,
    /// Each as `-o` takes it. A later one outranks an earlier one.
    options: Vec<String>,
    pub identity: Identity,
    /// The digest of the first credentials. The cache keeps their bytes apart from all others.
    pub scope: String,
}

/// The driver's own `-o`, and the directories that follow from it.
pub struct Defaults {
    pub options: Vec<String>,
    pub state_dir: PathBuf,
}

impl Volume {
    pub fn of(request: &Publish) -> anyhow::Result<(Self, Credentials)> {
        let capability = request.capability.as_ref().context("volume_capability is missing")?;
        let mount = capability.mount.as_ref().context("volume_capability has no access type")?;
        let is_unknown = |name: &&String| !name.contains('/') && !ATTRIBUTES.contains(&name.as_str());
        if let Some(name) = request.context.keys().find(is_unknown) {
            anyhow::bail!("a volume has no attribute {name:?}; it has {}", ATTRIBUTES.join(", "));
        }
        let source = request.context.get("source").context("the volume needs the attribute source")?;
        let source: Location = source.trim().parse()?;
        ensure!(
            source.scheme != Scheme::File,
            "a volume can't have a file:// source, which is a path on the node"
        );

        let mut options = Vec::new();
        for (option, names) in [
            ("endpoint", ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"]),
            ("region", ["AWS_REGION", "AWS_DEFAULT_REGION"]),
        ] {
            options.extend(secret(request, &names)?.map(|value| format!("{option}=\"{value}\"")));
        }
        if !mount.group.is_empty() {
            let group: u32 = mount.group.parse().context("volume_mount_group is not a number")?;
            options.push(format!("gid={group},file_mode=0664,dir_mode=0775"));
        }
        let written = mount.flags.iter().chain(request.context.get("options"));
        options.extend(written.flat_map(|text| text.lines()).map(|line| line.trim().to_owned()));
        if request.readonly || READER_ONLY_MODES.contains(&capability.access_mode.unwrap_or_default()) {
            options.push("ro".into());
        }
        let settings = Settings::parse_all(&options)?;
        let refused: Vec<_> =
            settings.names().filter(|name| !ALLOWED.split(' ').any(|it| it == *name)).collect();
        ensure!(
            refused.is_empty(),
            "a volume can't set {}; that is for the driver's own options",
            refused.join(", ")
        );

        let own = settings.alone()?.connection;
        let is_plain =
            |region: &String| region.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it));
        ensure!(own.region.iter().all(is_plain), "the region must be a plain name");
        let credentials = Credentials::of(request, source.scheme, own.anonymous)?;
        if credentials.identity == Identity::Driver {
            let advice = "give it a secret, a roleArn or the option anonymous";
            ensure!(!is_inline(request), "an inline volume can't use the driver's credentials: {advice}");
            ensure!(
                own.endpoint.is_none(),
                "the driver's credentials can't go to a volume's endpoint: {advice}"
            );
        }
        let (identity, scope) = (credentials.identity.clone(), credentials.digest.clone());
        Ok((Self { source: source.to_string(), options, identity, scope }, credentials))
    }

    /// Equal for two requests that ask for the same tree, whoever asks.
    pub fn digest(&self) -> String {
        digest(&(&self.source, &self.options, self.identity == Identity::Driver))
    }

    /// Like mount(8), it is writable unless something says otherwise or the source refuses.
    pub fn plan(&self, defaults: &Defaults, spool_dir: &Path) -> anyhow::Result<MountPlan> {
        let own = Settings::parse_all(&self.options)?;
        let given = Settings::parse_all(defaults.options.iter().chain(&self.options))?;
        let mut plan = if ["ro", "rw", "overlay"].iter().any(|name| given.has(name)) {
            MountPlan::new(Some(&self.source), &[], &given)?
        } else {
            let texts = defaults.options.iter().chain(&self.options).map(String::as_str);
            MountPlan::for_helper(&self.source, &Settings::parse_all(texts.chain(["rw"]))?)?
        };
        let mounts =
            plan.mounts.iter_mut().flat_map(|it| [&mut it.options].into_iter().chain(&mut it.read_only));
        for options in mounts.chain([&mut plan.daemon]) {
            if !given.has("cache_dir") {
                options.cache_dirs = vec![defaults.state_dir.join("cache")];
            }
            (options.spool_dir, options.allow_other) = (spool_dir.into(), true);
            options.cache_scope = Some(self.scope.clone());
            if self.identity != Identity::Driver {
                options.connection.anonymous &= own.has("anonymous");
                options.connection.profile = (!options.connection.anonymous).then(|| PROFILE.into());
            }
        }
        Ok(plan)
    }
}

/// kubelet marks inline volumes only if the CSIDriver has `podInfoOnMount`, but their ids always have the same form.
fn is_inline(request: &Publish) -> bool {
    request.context.get("csi.storage.k8s.io/ephemeral").is_some_and(|value| value == "true")
        || request.volume_id.strip_prefix("csi-").is_some_and(|hash| hash.len() == 64)
}
