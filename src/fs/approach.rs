//! Connecting to a source and asking what it is. This runs beside the preparation of the machine, and needs none of it.

use std::time::Duration;

use tokio_util::task::AbortOnDropHandle;

use super::OpenError;
use crate::config::{Access, Location, Options, Patterns};
use crate::index::{IndexError, Inquiry};
use crate::origin::{self, Connected, ListRequest, Listed};

/// A store that fails for this long at mount time is reported, not waited for.
pub(super) const PATIENCE: Duration = Duration::from_secs(15);
/// Compressed tars are included so that they can be refused with a clear message.
const ARCHIVE_NAMES: &str = "*.tar:*.zip:*.tar.*:*.tgz";

/// Dropping it abandons the requests.
pub struct Approach(AbortOnDropHandle<Result<(Connected, Root), OpenError>>);

/// What the mount will show.
pub(super) enum Root {
    /// With the directory in which it lies.
    Archive(Location, Listed),
    Prefix(Inquiry),
}

impl Approach {
    /// Needs a tokio context.
    pub fn start(location: &Location, options: &Options) -> Self {
        let (location, options) = (location.clone(), options.clone());
        Self(AbortOnDropHandle::new(tokio::spawn(async move {
            if let Some((connected, dir, archive)) = find_archive(&location, &options).await {
                return Ok((connected, Root::Archive(dir, archive)));
            }
            let connected = origin::connect(&location, &options).await?;
            let inquiry = Inquiry::start(connected.origin.clone(), &location);
            Ok((connected, Root::Prefix(inquiry)))
        })))
    }

    pub(super) async fn reached(self) -> Result<(Connected, Root), OpenError> {
        self.0.await.map_err(IndexError::from)?
    }
}

/// The source as one archive, and the way to its directory. A prefix of that name comes first, and so does any failure
/// that mounting it will report.
async fn find_archive(location: &Location, options: &Options) -> Option<(Connected, Location, Listed)> {
    let key = location.prefix.strip_suffix('/').filter(|_| options.access != Access::Rw)?;
    let (dir, name) = key.split_at(key.rfind('/').map_or(0, |slash| slash + 1));
    (Patterns::new(ARCHIVE_NAMES).may_match(&name.to_ascii_lowercase()) || options.archives.may_match(name))
        .then_some(())?;
    let dir = Location { prefix: dir.into(), ..location.clone() };
    let connected = origin::connect(&dir, options).await.ok()?;
    let quick = connected.origin.impatient(PATIENCE);
    let archive = quick.stat(key).await.ok()??;
    let below = ListRequest { prefix: location.prefix.clone(), max_keys: Some(1), ..ListRequest::default() };
    quick.list(&below).await.map_or(true, |page| page.objects.is_empty()).then_some((connected, dir, archive))
}
