//! One handler for each request: convert, call `fs`, reply.
//!
//! Whatever has no handler here gets `ENOSYS`, after which the kernel stops asking and falls back by itself:
//! extended attributes, `statx`, `lseek`, `copy_file_range`, `access`. Locks never leave the kernel.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use fuser::{
    BsdFileFlags, Errno, FileHandle, Filesystem, FopenFlags, Generation, INodeNo, InitFlags, IoctlFlags,
    KernelConfig, LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData,
    ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyIoctl, ReplyOpen, ReplyStatfs,
    ReplyWrite, Request, RequestId, TimeOrNow, WriteFlags,
};

use super::convert::{self, ABSENT, Subject, errno, file_attr, file_type, open_flags, open_mode};
use super::dispatch::{Dispatcher, Needs, Reply};
use super::figures;
use super::links::NewLinks;
use super::resume::Init;
use crate::buffer::slices;
use crate::fs::{Attr, AttrChange, CallId, Creator, Fs, FsError, HandleId, Io, Opened, Unread};
use crate::index::{Kind, NodeId};

/// Ids are never reused.
const GENERATION: Generation = Generation(0);

pub struct Adapter {
    fs: Arc<Fs>,
    calls: Dispatcher,
    new_links: Arc<NewLinks>,
    stack_depth: u32,
    /// What the kernel offered, and whether passthrough was agreed on.
    agreed: Arc<OnceLock<(Init, bool)>>,
}

/// Runs `$call` about `$subject` with `$fs` bound to the file system, and passes its result to `$answer`.
macro_rules! call {
    ($self:ident, $request:ident, $reply:ident, $subject:expr, |$fs:ident| $call:expr, $answer:expr) => {
        spool_call!($self, $request, $reply, $subject, if false, |$fs| $call, $answer)
    };
}

/// The same for a call that uses the spool, if `$needs` says so. It is answered once its changes are in the journal.
macro_rules! spool_call {
    ($self:ident, $request:ident, $reply:ident, $subject:expr, $(if $needs:expr,)? |$fs:ident| $call:expr,
     $answer:expr) => {{
        let ($fs, needs_spool) = ($self.fs.clone(), $($needs &&)? $self.fs.is_writable());
        let subject = Subject::from($subject);
        let call = async move {
            let outcome: Result<_, FsError> = async { $call }.await;
            needs_spool.then(|| $fs.flush_journal());
            outcome.map_err(|error| errno(&$fs, subject, &error))
        };
        $self.calls.run(($request, if needs_spool { Needs::Spool } else { Needs::NoDrive }), $reply, call, $answer)
    }};
}

impl Adapter {
    pub fn new(
        fs: Arc<Fs>,
        runtime: tokio::runtime::Handle,
        threads: usize,
        stack_depth: u32,
        agreed: Arc<OnceLock<(Init, bool)>>,
    ) -> Self {
        let calls = Dispatcher::new(runtime, fs.timeout(), threads);
        Self { calls, fs, new_links: Arc::new(NewLinks::new()), stack_depth, agreed }
    }

    /// Wraps the answer to a call that must not be repeated. The call stays in the handover until it is answered.
    fn once<R, T, A: FnOnce(R, T)>(&self, request: &Request, answer: A) -> impl FnOnce(R, T) + use<R, T, A> {
        let unanswered = self.fs.unanswered(call_id(request));
        move |reply, value| {
            answer(reply, value);
            drop(unanswered);
        }
    }

    fn entry(&self, request: &Request) -> impl FnOnce(ReplyEntry, Attr) + use<> {
        let lifetime = self.fs.fresh.lifetime();
        self.once(request, move |reply: ReplyEntry, attr| {
            reply.entry(&lifetime, &file_attr(&attr), GENERATION)
        })
    }

    fn list<R: Reply>(
        &self,
        (request, ino, fh, offset): (&Request, INodeNo, FileHandle, u64),
        reply: R,
        add: impl Fn(&mut R, u64, &str, &Attr) -> bool + Send + 'static,
        end: fn(R),
    ) {
        let (id, lister) = (NodeId(ino.0), self.fs.clone());
        call!(
            self,
            request,
            reply,
            ino,
            |fs| fs.dirs.readdir(id, HandleId(fh.0), offset).await,
            move |mut reply, snapshot| {
                match lister
                    .dirs
                    .entries(id, &snapshot, offset, |next, name, attr| add(&mut reply, next, name, attr))
                {
                    Ok(()) => end(reply),
                    Err(error) => reply.fail(errno(&lister, ino.into(), &error)),
                }
            }
        )
    }
}

fn done(reply: ReplyEmpty, (): ()) {
    reply.ok();
}

fn data(reply: ReplyData, bytes: Bytes) {
    reply.data(&bytes);
}

fn parts(reply: ReplyData, parts: Vec<Bytes>) {
    reply.data_vectored(&slices(&parts));
}

fn found(
    fs: &Fs,
    reply: ReplyEntry,
    dir: NodeId,
    name: &str,
    (attr, expires): (Option<Attr>, Option<Instant>),
) {
    match attr {
        // Only the attributes expire at once. So a `stat` asks for the directory's mtime, and a path walk through it
        // doesn't.
        Some(attr) if attr.kind == Kind::Dir && fs.is_overdue(&attr) => reply.entry_with_ttls(
            &Duration::ZERO,
            &fs.fresh.lifetime_until(expires),
            &file_attr(&attr),
            GENERATION,
        ),
        Some(attr) => {
            reply.entry(&fs.fresh.name_lifetime(dir, name, &attr, expires), &file_attr(&attr), GENERATION)
        }
        None => reply.entry(&fs.fresh.absence_lifetime(expires), &ABSENT, GENERATION),
    }
}

/// The kernel sets the highest bit when it sends a request again.
fn call_id(request: &Request) -> CallId {
    CallId(request.request_id().0 & (u64::MAX >> 1))
}

fn creator(request: &Request, owner: Owner, mode: u32) -> Creator {
    Creator { uid: owner.uid, gid: owner.gid, mode: (mode & 0o7777) as u16, call: call_id(request) }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // One by one: a bit that the kernel lacks fails the whole call.
        for wanted in [
            InitFlags::FUSE_DO_READDIRPLUS,
            InitFlags::FUSE_PARALLEL_DIROPS,
            InitFlags::FUSE_ATOMIC_O_TRUNC,
            InitFlags::FUSE_CACHE_SYMLINKS,
        ] {
            let _ = config.add_capabilities(wanted);
        }
        if !self.fs.is_writable() {
            let _ = config.add_capabilities(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP);
        }
        let passes = config.add_capabilities(InitFlags::FUSE_PASSTHROUGH).is_ok();
        let _ = self
            .agreed
            .set((Init::of(config), passes && config.set_max_stack_depth(self.stack_depth).is_ok()));
        // Releases share this queue with readahead, and must not wait behind reads of a slow store.
        let _ = config.set_max_background(4096);
        let _ = config.set_congestion_threshold(3072);
        Ok(())
    }

    fn interrupt(&self, _: &Request, id: RequestId) -> Result<(), Errno> {
        self.calls.interrupt(id)
    }

    fn lookup(&self, request: &Request, ino: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let parent = NodeId(ino.0);
        if let Some(name) = name.to_str().filter(|it| it.len() <= 255)
            && let Some(Ok(attr)) = self.fs.names.try_lookup(parent, name)
        {
            figures::REQUESTS.add(1);
            return found(&self.fs, reply, parent, name, (attr, None));
        }
        let (name, finder) = (convert::name(name), self.fs.clone());
        let subject = Subject::from((ino, &name));
        let lookup = async move |fs: &Fs| match name {
            Ok(name) => fs.lookup(parent, &name).await.map(|answer| (name, answer)),
            Err(FsError::NotUtf8) => Ok((String::new(), (None, None))),
            Err(error) => Err(error),
        };
        call!(
            self,
            request,
            reply,
            subject,
            |fs| lookup(&fs).await,
            move |reply, (name, answer): (String, _)| { found(&finder, reply, parent, &name, answer) }
        )
    }

    fn forget(&self, _: &Request, ino: INodeNo, _: u64) {
        self.fs.forget(NodeId(ino.0));
    }

    fn getattr(&self, request: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let answer =
            |fs: &Fs, reply: ReplyAttr, attr| reply.attr(&fs.fresh.attr_lifetime(&attr), &file_attr(&attr));
        match self.fs.known_attr(NodeId(ino.0)) {
            Ok(attr) if self.fs.is_overdue(&attr) => {
                let finder = self.fs.clone();
                return call!(
                    self,
                    request,
                    reply,
                    ino,
                    |fs| fs.recent_attr(attr.id, attr.kind).await,
                    move |reply, attr| { answer(&finder, reply, attr) }
                );
            }
            Ok(attr) => match self.new_links.take(request.pid(), attr.id) {
                Some(id) => reply.attr(&Duration::ZERO, &file_attr(&Attr { id, ..attr })),
                None => answer(&self.fs, reply, attr),
            },
            Err(error) => reply.error(errno(&self.fs, ino.into(), &error)),
        }
        figures::REQUESTS.add(1);
    }

    fn setattr(
        &self,
        request: &Request,
        ino: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        atime: Option<TimeOrNow>,
        mtime: Option<TimeOrNow>,
        _: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let (mode, lifetime) = (mode.map(|mode| (mode & 0o7777) as u16), self.fs.fresh.lifetime());
        let change = AttrChange {
            mode,
            uid,
            gid,
            size,
            atime: atime.map(convert::time),
            mtime: mtime.map(convert::time),
            is_mtime_now: matches!(mtime, Some(TimeOrNow::Now)),
        };
        spool_call!(
            self,
            request,
            reply,
            ino,
            |fs| fs.setattr(NodeId(ino.0), change).await,
            move |reply, attr| {
                reply.attr(&lifetime, &file_attr(&attr));
            }
        )
    }

    fn readlink(&self, request: &Request, ino: INodeNo, reply: ReplyData) {
        call!(self, request, reply, ino, |fs| fs.reads.readlink(NodeId(ino.0)).await, data)
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        _: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        if mode & libc::S_IFMT != libc::S_IFREG {
            return reply.error(Errno::EPERM);
        }
        let (name, by) = (convert::name(name), creator(request, owner, mode));
        spool_call!(
            self,
            request,
            reply,
            (parent, &name),
            |fs| fs.edits.make_empty_file(NodeId(parent.0), &name?, by).await,
            self.entry(request)
        )
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let (name, by) = (convert::name(name), creator(request, owner, mode));
        spool_call!(
            self,
            request,
            reply,
            (parent, &name),
            |fs| fs.edits.mkdir(NodeId(parent.0), &name?, by).await,
            self.entry(request)
        )
    }

    fn symlink(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let (name, target) = (convert::name(name), Bytes::copy_from_slice(target.as_os_str().as_bytes()));
        let by = creator(request, owner, 0o777);
        spool_call!(
            self,
            request,
            reply,
            (parent, &name),
            |fs| fs.edits.symlink(NodeId(parent.0), &name?, by, target).await,
            self.entry(request)
        )
    }

    fn link(&self, request: &Request, ino: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let (name, call) = (convert::name(name), call_id(request));
        let (new_links, thread, lifetime) = (self.new_links.clone(), request.pid(), self.fs.fresh.lifetime());
        let answer = move |reply: ReplyEntry, attr: Attr| {
            new_links.add(thread, attr.id, NodeId(ino.0));
            reply.entry_with_ttls(&Duration::ZERO, &lifetime, &file_attr(&attr), GENERATION);
        };
        spool_call!(
            self,
            request,
            reply,
            (parent, &name),
            |fs| fs.link(NodeId(ino.0), NodeId(parent.0), &name?, call).await,
            self.once(request, answer)
        )
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let (name, call) = (convert::name(name), call_id(request));
        spool_call!(
            self,
            request,
            reply,
            (parent, &name),
            |fs| fs.edits.remove(NodeId(parent.0), &name?, false, call).await,
            self.once(request, done)
        )
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let (name, call) = (convert::name(name), call_id(request));
        spool_call!(
            self,
            request,
            reply,
            (parent, &name),
            |fs| fs.edits.remove(NodeId(parent.0), &name?, true, call).await,
            self.once(request, done)
        )
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        if !RenameFlags::RENAME_NOREPLACE.contains(flags) {
            return reply.error(Errno::EINVAL);
        }
        let (from, to, call) = (NodeId(parent.0), NodeId(new_parent.0), call_id(request));
        let (name, new_name) = (convert::name(name), convert::name(new_name));
        spool_call!(
            self,
            request,
            reply,
            (parent, &name),
            |fs| fs.edits.rename((from, &name?), (to, &new_name?), flags.is_empty(), call).await,
            self.once(request, done)
        )
    }

    fn open(&self, request: &Request, ino: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let (mode, call) = (open_mode(flags.0), call_id(request));
        spool_call!(self, request, reply, ino, if mode.write || mode.truncate, |fs| fs.handles.open_file(NodeId(ino.0), mode, call).await, |reply, opened| {
            let (fh, flags) = (FileHandle(opened.handle.0), open_flags(&opened));
            let Io::Passthrough(backing) = opened.io else { return reply.opened(fh, flags) };
            // SAFETY: the handle keeps the id registered, and `into_raw` keeps the wrapper from closing it.
            let id = unsafe { reply.wrap_backing(backing) };
            reply.opened_passthrough(fh, flags, &id);
            id.into_raw();
        })
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        flags: i32,
        _: bool,
        owner: Owner,
        reply: ReplyCreate,
    ) {
        let (name, by, mode) = (convert::name(name), creator(request, owner, mode), open_mode(flags));
        let lifetime = self.fs.fresh.lifetime();
        spool_call!(
            self,
            request,
            reply,
            (parent, &name),
            |fs| fs.create(NodeId(parent.0), &name?, by, mode).await,
            self.once(request, move |reply: ReplyCreate, (attr, opened): (Attr, Opened)| {
                let (attr, fh, flags) = (file_attr(&attr), FileHandle(opened.handle.0), open_flags(&opened));
                let Io::Passthrough(backing) = opened.io else {
                    return reply.created(&lifetime, &attr, GENERATION, fh, flags);
                };
                // SAFETY: as in `open`.
                let id = unsafe { reply.wrap_backing(backing) };
                reply.created_passthrough(&lifetime, &attr, GENERATION, fh, flags, &id);
                id.into_raw();
            })
        )
    }

    fn read(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let (id, len, mut unanswered) = (NodeId(ino.0), size as usize, Some(reply));
        let tried = self.fs.reads.try_read(id, offset, len, |parts| {
            unanswered.take().into_iter().for_each(|reply| reply.data_vectored(parts))
        });
        match unanswered {
            Some(reply) => {
                spool_call!(self, request, reply, ino, if tried == Err(Unread::InSpool), |fs| fs.reads.read_parts(id, offset, len).await, parts)
            }
            None => figures::REQUESTS.add(1),
        }
    }

    fn write(
        &self,
        request: &Request,
        ino: INodeNo,
        fh: FileHandle,
        offset: u64,
        data: &[u8],
        flags: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let (handle, len, by_mapping) =
            (HandleId(fh.0), data.len() as u32, flags.contains(WriteFlags::FUSE_WRITE_CACHE));
        if self.calls.lend(|| self.fs.writes.try_write(handle, offset, data, by_mapping)).flatten().is_some()
        {
            figures::REQUESTS.add(1);
            return reply.written(len);
        }
        let data = data.to_vec();
        spool_call!(
            self,
            request,
            reply,
            ino,
            |fs| fs.writes.write(handle, offset, data, by_mapping).await,
            move |reply, ()| reply.written(len)
        )
    }

    fn fallocate(
        &self,
        request: &Request,
        ino: INodeNo,
        fh: FileHandle,
        offset: u64,
        len: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        spool_call!(
            self,
            request,
            reply,
            ino,
            |fs| fs.writes.fallocate(HandleId(fh.0), offset, len, mode).await,
            done
        )
    }

    fn flush(&self, request: &Request, ino: INodeNo, fh: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        if !self.fs.is_writable() {
            // After `ENOSYS` the kernel sends no more flushes. No-open alone doesn't stop them.
            return reply.error(Errno::ENOSYS);
        }
        spool_call!(self, request, reply, ino, |fs| fs.handles.flush(HandleId(fh.0)).await, done)
    }

    fn release(
        &self,
        request: &Request,
        ino: INodeNo,
        fh: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let release = async move |fs: &Fs| {
            fs.handles.release(NodeId(ino.0), HandleId(fh.0)).await;
            Ok(())
        };
        call!(self, request, reply, ino, |fs| release(&fs).await, done)
    }

    fn fsync(&self, request: &Request, ino: INodeNo, fh: FileHandle, _: bool, reply: ReplyEmpty) {
        spool_call!(
            self,
            request,
            reply,
            ino,
            |fs| fs.writes.fsync(NodeId(ino.0), HandleId(fh.0)).await,
            done
        )
    }

    fn fsyncdir(&self, request: &Request, ino: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        spool_call!(self, request, reply, ino, |fs| fs.writes.fsync_dir(NodeId(ino.0)).await, done)
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let (handle, may_keep) = self.fs.dirs.opendir();
        let keep = FopenFlags::FOPEN_CACHE_DIR | FopenFlags::FOPEN_KEEP_CACHE;
        reply.opened(FileHandle(handle.0), if may_keep { keep } else { FopenFlags::empty() });
    }

    fn readdir(&self, request: &Request, ino: INodeNo, fh: FileHandle, offset: u64, reply: ReplyDirectory) {
        let add = |reply: &mut ReplyDirectory, next, name: &str, attr: &Attr| {
            reply.add(INodeNo(attr.id.0), next, file_type(attr.kind), name)
        };
        self.list((request, ino, fh, offset), reply, add, ReplyDirectory::ok);
    }

    fn readdirplus(
        &self,
        request: &Request,
        ino: INodeNo,
        fh: FileHandle,
        offset: u64,
        reply: ReplyDirectoryPlus,
    ) {
        let fs = self.fs.clone();
        let add = move |reply: &mut ReplyDirectoryPlus, next, name: &str, attr: &Attr| {
            let lifetime = fs.fresh.name_lifetime(NodeId(ino.0), name, attr, None);
            reply.add(INodeNo(attr.id.0), next, name, &lifetime, &file_attr(attr), GENERATION)
        };
        self.list((request, ino, fh, offset), reply, add, ReplyDirectoryPlus::ok);
    }

    fn releasedir(&self, _: &Request, _: INodeNo, fh: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.fs.dirs.releasedir(HandleId(fh.0));
        reply.ok();
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        const BLOCK: u64 = 4096;
        let space = self.fs.space();
        let (used, free) = (space.used_bytes.div_ceil(BLOCK), space.free_bytes / BLOCK);
        reply.statfs(used + free, free, free, space.files + free, free, BLOCK as u32, 255, BLOCK as u32);
    }

    fn ioctl(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        _: IoctlFlags,
        _: u32,
        _: &[u8],
        _: u32,
        reply: ReplyIoctl,
    ) {
        reply.error(Errno::ENOTTY);
    }
}
