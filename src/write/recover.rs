//! Finishing the uploads of dead mounts, without a mount.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::sync::Arc;

use super::op::path_of;
use super::open::{Setting, WriterError, load};
use super::report::Recovered;
use super::spool::{Found, Header, Spool, SpoolError};
use super::{Peers, Siblings, Then, Unsynced, Writer, journal};
use crate::config::{Access, Connection, Options};
use crate::origin::{self, Connected, HIDDEN_DIR, StoreError};
use crate::path::is_within;

/// Delivers what every abandoned spool in `spool_dir` owes.
pub async fn recover(options: &Options) -> Result<Recovered, SpoolError> {
    let mut recovered = Recovered::default();
    for found in Spool::find(&options.spool_dir, |header| !header.overlay)? {
        match found {
            Found::InUse => recovered.in_use += 1,
            Found::Unusable(error) => recovered.errors.push(error.to_string()),
            Found::Abandoned(spool, header) => {
                recovered.spools += 1;
                let dir = spool.dir().to_owned();
                if let Err(error) = deliver(spool, &header, options, &mut recovered).await {
                    let names = owed_names(&dir).unwrap_or_default();
                    let names = names[..names.len().min(super::report::MOST_NAMES)].join(", ");
                    let (source, dir) = (header.location(), dir.display());
                    recovered.errors.push(format!(
                        "cannot deliver {names} to {source}: {error}\nThe data is safe in {dir}; \
                         run `warmfs recover` again once that is fixed."
                    ));
                }
            }
        }
    }
    Ok(recovered)
}

pub(super) async fn deliver(
    spool: Arc<Spool>,
    header: &Header,
    given: &Options,
    recovered: &mut Recovered,
) -> Result<(), WriterError> {
    let recorded = header.connection.clone();
    // The spool says where the data belongs; the caller may bring other credentials.
    let connection = Connection {
        profile: given.connection.profile.clone().or(recorded.profile.clone()),
        ca_bundle: given.connection.ca_bundle.clone().or(recorded.ca_bundle.clone()),
        endpoint: given.connection.endpoint.clone().or(recorded.endpoint.clone()),
        ..recorded.clone()
    };
    let options = Options {
        access: Access::Rw,
        connection,
        storage_class: given.storage_class.clone().or(header.storage_class.clone()),
        sse: given.sse.clone().or(header.sse.clone()),
        sse_kms_key: given.sse_kms_key.clone().or(header.sse_kms_key.clone()),
        upload_checksum: header.upload_checksum,
        writers: header.writers,
        ..given.clone()
    };
    let location = header.location();
    let Connected { origin: store, sink, connection } = origin::connect(&location, &options).await?;
    if recorded.endpoint.is_none() && store.identity() != header.store_identity {
        let (ours, theirs) = (store.identity(), &header.store_identity);
        return Err(StoreError::Config(format!("the spool belongs to {theirs}, not {ours}")).into());
    }
    let (peers, siblings) = (Peers::new(store.clone(), &location, &Default::default()), Siblings::new());
    let setting = Setting { store, connection, sink, location, options, cache: None, peers, siblings };
    drain(&load(spool, setting, false).await?, recovered).await;
    Ok(())
}

/// Delivers what a writer that no mount uses still owes, and closes it.
pub(super) async fn drain(writer: &Writer, recovered: &mut Recovered) {
    let debts = writer.debts();
    let aborted = debts.uploader.abort_strays().await;
    writer.start(&Siblings::none());
    let synced = debts.sync("", Then::ReleaseLease).await;
    let closed = writer.close().await;
    recovered.delivered += writer.books.read(|core| core.delivered());
    recovered.set_aside.extend(debts.aside.all());
    let owed = [synced, closed].into_iter().filter_map(Result::err).find(|unsynced| unsynced.count > 0);
    recovered.errors.extend(owed.map(|owed| Unsynced { set_aside: Vec::new(), ..owed }.to_string()));
    recovered
        .errors
        .extend(aborted.err().map(|error| format!("cannot abort an open multipart upload: {error}")));
}

/// Blocking. The files that dead mounts of `source` (`s3://bucket/prefix/`) still owe.
pub fn abandoned(spool_dir: &Path, source: &str) -> io::Result<Vec<String>> {
    let is_ours = |header: &Header| !header.overlay && header.location().to_string() == source;
    let mut names = Vec::new();
    for found in Spool::find(spool_dir, is_ours).map_err(io::Error::other)? {
        if let Found::Abandoned(spool, _) = found {
            names.extend(owed_names(spool.dir())?);
        }
    }
    Ok(names)
}

pub(super) fn owed_names(dir: &Path) -> io::Result<Vec<String>> {
    let replayed = journal::read(dir)?;
    let closed =
        replayed.ops.values().map(|op| path_of(&op.key).0).filter(|path| !is_within(path, HIDDEN_DIR));
    let names: BTreeSet<_> =
        closed.chain(replayed.drafts.values().map(|draft| draft.path.as_str())).collect();
    Ok(names.into_iter().map(str::to_owned).collect())
}
