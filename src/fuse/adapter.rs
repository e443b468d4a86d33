//! One handler for each request: convert, call `fs`, reply.
//!
//! Whatever has no handler here gets `ENOSYS`, after which the kernel stops asking and falls back by itself:
//! extended attributes, `statx`, `lseek`, `copy_file_range`, `access`. Locks never leave the kernel.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::SystemTime;

use bytes::Bytes;
use fuser::{
    BsdFileFlags, Errno, FileHandle, Filesystem, FopenFlags, Generation, INodeNo, InitFlags, IoctlFlags,
    KernelConfig, LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData,
    ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyIoctl, ReplyOpen, ReplyStatfs,
    ReplyWrite, Request, RequestId, TimeOrNow, WriteFlags,
};

use super::convert::{self, ABSENT, errno, file_attr, file_type, open_flags, open_mode};
use super::dispatch::{Dispatcher, Needs, Reply};
use super::figures;
use crate::fs::{Attr, AttrChange, Creator, Fs, FsError, HandleId, Io, Unread};
use crate::index::NodeId;

/// Ids are never reused.
const GENERATION: Generation = Generation(0);

pub struct Adapter {
    fs: Arc<Fs>,
    calls: Dispatcher,
    stack_depth: u32,
    has_passthrough: Arc<AtomicBool>,
}

/// Runs `$call` with `$fs` bound to the file system, and passes its result to `$answer`.
macro_rules! call {
    ($self:ident, $request:ident, $reply:ident, |$fs:ident| $call:expr, $answer:expr) => {{
        let $fs = $self.fs.clone();
        $self.calls.run(($request, Needs::NoDrive), $reply, async move { $call }, $answer)
    }};
}

/// The same for a call that uses the spool, if `$needs` says so. It is answered once its changes are in the journal.
macro_rules! spool_call {
    ($self:ident, $request:ident, $reply:ident, $(if $needs:expr,)? |$fs:ident| $call:expr, $answer:expr) => {{
        let ($fs, needs_spool) = ($self.fs.clone(), $self.fs.is_writable() $(&& $needs)?);
        let call = async move {
            let outcome = async { $call }.await;
            needs_spool.then(|| $fs.flush_journal());
            outcome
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
        has_passthrough: Arc<AtomicBool>,
    ) -> Self {
        Self { calls: Dispatcher::new(runtime, fs.timeout(), threads), fs, stack_depth, has_passthrough }
    }

    fn entry(&self) -> impl FnOnce(ReplyEntry, Attr) + use<> {
        let lifetime = self.fs.fresh.lifetime();
        move |reply, attr| reply.entry(&lifetime, &file_attr(&attr), GENERATION)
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
            |fs| fs.dirs.readdir(id, HandleId(fh.0), offset).await,
            move |mut reply, snapshot| {
                match lister
                    .dirs
                    .entries(id, &snapshot, offset, |next, name, attr| add(&mut reply, next, name, attr))
                {
                    Ok(()) => end(reply),
                    Err(error) => reply.fail(errno(&error)),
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

fn found(fs: &Fs, reply: ReplyEntry, dir: NodeId, name: &str, attr: Option<Attr>) {
    match attr {
        Some(attr) => reply.entry(&fs.fresh.name_lifetime(dir, name, &attr), &file_attr(&attr), GENERATION),
        None => reply.entry(&fs.fresh.absence_lifetime(), &ABSENT, GENERATION),
    }
}

fn creator(owner: Owner, mode: u32) -> Creator {
    Creator { uid: owner.uid, gid: owner.gid, mode: (mode & 0o7777) as u16 }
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
        self.has_passthrough.store(passes && config.set_max_stack_depth(self.stack_depth).is_ok(), SeqCst);
        // Releases share this queue with readahead, and must not wait behind reads of a slow store.
        let _ = config.set_max_background(4096);
        let _ = config.set_congestion_threshold(3072);
        Ok(())
    }

    fn interrupt(&self, _: &Request, id: RequestId) -> Result<(), Errno> {
        self.calls.interrupt(id)
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let parent = NodeId(parent.0);
        if let Some(name) = name.to_str().filter(|it| it.len() <= 255)
            && let Some(Ok(attr)) = self.fs.names.try_lookup(parent, name)
        {
            figures::REQUESTS.add(1);
            return found(&self.fs, reply, parent, name, attr);
        }
        let (name, finder) = (convert::name(name), self.fs.clone());
        let lookup = async move |fs: Arc<Fs>| match name {
            Ok(name) => fs.lookup(parent, &name).await.map(|attr| (name, attr)),
            Err(FsError::NotUtf8) => Ok((String::new(), None)),
            Err(error) => Err(error),
        };
        call!(self, request, reply, |fs| lookup(fs).await, move |reply, (name, attr): (String, _)| {
            found(&finder, reply, parent, &name, attr)
        })
    }

    fn forget(&self, _: &Request, ino: INodeNo, _: u64) {
        self.fs.forget(NodeId(ino.0));
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        figures::REQUESTS.add(1);
        match self.fs.names.getattr(NodeId(ino.0)) {
            Ok(attr) => reply.attr(&self.fs.fresh.attr_lifetime(&attr), &file_attr(&attr)),
            Err(error) => reply.error(errno(&error)),
        }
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
        };
        spool_call!(self, request, reply, |fs| fs.setattr(NodeId(ino.0), change).await, move |reply, attr| {
            reply.attr(&lifetime, &file_attr(&attr));
        })
    }

    fn readlink(&self, request: &Request, ino: INodeNo, reply: ReplyData) {
        call!(self, request, reply, |fs| fs.reads.readlink(NodeId(ino.0)).await, data)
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
        let (name, by) = (convert::name(name), creator(owner, mode));
        spool_call!(
            self,
            request,
            reply,
            |fs| fs.edits.make_empty_file(NodeId(parent.0), &name?, by).await,
            self.entry()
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
        let (name, by) = (convert::name(name), creator(owner, mode));
        spool_call!(
            self,
            request,
            reply,
            |fs| fs.edits.mkdir(NodeId(parent.0), &name?, by).await,
            self.entry()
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
        let by = creator(owner, 0o777);
        spool_call!(
            self,
            request,
            reply,
            |fs| fs.edits.symlink(NodeId(parent.0), &name?, by, target).await,
            self.entry()
        )
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = convert::name(name);
        spool_call!(self, request, reply, |fs| fs.edits.remove(NodeId(parent.0), &name?, false).await, done)
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = convert::name(name);
        spool_call!(self, request, reply, |fs| fs.edits.remove(NodeId(parent.0), &name?, true).await, done)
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
        let (from, to) = (NodeId(parent.0), NodeId(new_parent.0));
        let (name, new_name) = (convert::name(name), convert::name(new_name));
        spool_call!(
            self,
            request,
            reply,
            |fs| fs.edits.rename((from, &name?), (to, &new_name?), flags.is_empty()).await,
            done
        )
    }

    fn open(&self, request: &Request, ino: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let mode = open_mode(flags.0);
        spool_call!(self, request, reply, if mode.write || mode.truncate, |fs| fs.handles.open_file(NodeId(ino.0), mode).await, |reply, opened| {
            let (fh, flags) = (FileHandle(opened.handle.0), open_flags(&opened));
            let Io::Passthrough(backing) = &opened.io else { return reply.opened(fh, flags) };
            // SAFETY: `backing` keeps the id registered, and `into_raw` keeps the wrapper from closing it.
            let id = unsafe { reply.wrap_backing(backing.id()) };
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
        let (name, by, mode) = (convert::name(name), creator(owner, mode), open_mode(flags));
        let lifetime = self.fs.fresh.lifetime();
        spool_call!(
            self,
            request,
            reply,
            |fs| fs.create(NodeId(parent.0), &name?, by, mode).await,
            move |reply, (attr, opened)| {
                let (attr, fh, flags) = (file_attr(&attr), FileHandle(opened.handle.0), open_flags(&opened));
                let Io::Passthrough(backing) = &opened.io else {
                    return reply.created(&lifetime, &attr, GENERATION, fh, flags);
                };
                // SAFETY: as in `open`.
                let id = unsafe { reply.wrap_backing(backing.id()) };
                reply.created_passthrough(&lifetime, &attr, GENERATION, fh, flags, &id);
                id.into_raw();
            }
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
        let tried = self.fs.reads.try_read(id, offset, len, |bytes| {
            unanswered.take().into_iter().for_each(|reply| reply.data(bytes))
        });
        match unanswered {
            Some(reply) => {
                spool_call!(self, request, reply, if tried == Err(Unread::InSpool), |fs| fs.reads.read(id, offset, len).await, data)
            }
            None => figures::REQUESTS.add(1),
        }
    }

    fn write(
        &self,
        request: &Request,
        _: INodeNo,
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
            |fs| fs.writes.write(handle, offset, data, by_mapping).await,
            move |reply, ()| reply.written(len)
        )
    }

    fn fallocate(
        &self,
        request: &Request,
        _: INodeNo,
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
            |fs| fs.writes.fallocate(HandleId(fh.0), offset, len, mode).await,
            done
        )
    }

    fn flush(&self, request: &Request, _: INodeNo, fh: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        if !self.fs.is_writable() {
            // The kernel then sends no more, which no-open alone doesn't achieve.
            return reply.error(Errno::ENOSYS);
        }
        spool_call!(self, request, reply, |fs| fs.handles.flush(HandleId(fh.0)).await, done)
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
        let release = async move |fs: Arc<Fs>| {
            fs.handles.release(NodeId(ino.0), HandleId(fh.0)).await;
            Ok(())
        };
        call!(self, request, reply, |fs| release(fs).await, done)
    }

    fn fsync(&self, request: &Request, ino: INodeNo, fh: FileHandle, _: bool, reply: ReplyEmpty) {
        spool_call!(self, request, reply, |fs| fs.writes.fsync(NodeId(ino.0), HandleId(fh.0)).await, done)
    }

    fn fsyncdir(&self, request: &Request, ino: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        spool_call!(self, request, reply, |fs| fs.writes.fsync_dir(NodeId(ino.0)).await, done)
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
            let lifetime = fs.fresh.name_lifetime(NodeId(ino.0), name, attr);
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
