//! Taking over the writer of the last server. Unlike after a crash, the programs are still there: their drafts stay
//! open, their saves go on, and every spool file is as it was left.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use super::aside::Aside;
use super::blob::{BLOBS, Blob, SavedBlob};
use super::books::{Books, REVOKED};
use super::core::Core;
use super::journal::{self, Head};
use super::open::Setting;
use super::spool::{Spool, at};
use super::spool_file::SpoolFile;
use super::{Rules, Writer};
use crate::config::host_name;
use crate::handover::{Handover, Table, Tag, missing};

/// Its directory.
pub(super) const SPOOL: Table<(), OsString> = Table::new(Tag::Spool);

/// The blobs and spool files that the mount's nodes may refer to. The others become garbage when this is dropped.
#[derive(Default)]
pub struct Remains {
    spool: Option<Arc<Spool>>,
    blobs: HashMap<u64, Arc<Blob>>,
    files: BTreeMap<u64, Arc<SpoolFile>>,
}

impl Remains {
    /// For a mount that has no writer.
    pub fn of_reader(handover: &Handover) -> io::Result<Self> {
        let mut remains = Self::default();
        handover.take(BLOBS)?.into_iter().for_each(|(id, saved)| remains.add(id, saved, handover));
        Ok(remains)
    }

    fn add(&mut self, id: u64, saved: SavedBlob, handover: &Handover) {
        Blob::skip_ids(id);
        self.blobs.entry(id).or_insert_with(|| saved.resume(id, &self.files, handover));
    }

    pub fn blob(&self, id: u64) -> io::Result<Arc<Blob>> {
        self.blobs.get(&id).cloned().ok_or_else(|| missing("file content"))
    }

    /// If the file was removed from outside, using it fails, as it would have under the last server.
    pub fn file(&mut self, id: u64) -> io::Result<Arc<SpoolFile>> {
        let spool = self.spool.as_ref().ok_or_else(|| missing("spool"))?;
        spool.skip_file_ids(id);
        Ok(self.files.entry(id).or_insert_with(|| SpoolFile::at(spool, id)).clone())
    }
}

/// Blocking. Sends no request.
pub fn resume(setting: Setting, handover: &Handover) -> io::Result<(Arc<Writer>, Remains)> {
    let dir = handover.take_one(SPOOL)?.ok_or_else(|| missing("spool"))?;
    let spool = Spool::resume(dir.into(), handover)?;
    setting.peers.set_own_id(&spool.id());
    let replayed =
        journal::catch_up(spool.dir(), handover).map_err(at(spool.dir())).map_err(io::Error::other)?;
    let files = SpoolFile::all(&spool, &replayed)?;
    files.values().for_each(|file| _ = file.look());
    let mut remains = Remains { spool: Some(spool.clone()), files, ..Remains::default() };
    handover.take(BLOBS)?.into_iter().for_each(|(id, saved)| remains.add(id, saved, handover));
    for id in replayed.ops.values().filter_map(|op| op.blob) {
        let record = replayed.blobs.get(&id).ok_or_else(|| missing("file content"))?;
        remains.add(id, record.clone().into(), handover);
    }
    Blob::skip_ids(replayed.blobs.keys().max().copied().unwrap_or(0));

    let (rules, now) = (Rules::new(&setting.location.prefix, &setting.options), setting.siblings.started);
    let op = |(seq, record): (_, &journal::OpRecord)| {
        record.op(seq, record.blob.and_then(|id| remains.blobs.get(&id)), now)
    };
    let ops = replayed.ops.iter().map(|(seq, record)| op((*seq, record))).collect();
    let mut core = Core::new(rules, host_name(), Head { epoch: spool.epoch(), ..Head::default() });
    core.resume(&replayed, ops, remains.blobs.values(), handover.take_one(REVOKED)?, Instant::now());
    let aside = Aside::new(&spool);
    aside.resume(handover)?;
    let writer = Writer::new(Books::resume(spool, core, &replayed)?, aside, setting);
    writer.keep(handover)?;
    Ok((Arc::new(writer), remains))
}
