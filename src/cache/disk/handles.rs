//! A bounded pool of open files.

use std::hash::Hash;
use std::io;
use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;

pub struct Handles<K: Hash + Eq, V>(Mutex<LruCache<K, Arc<V>>>);

impl<K: Hash + Eq + Copy, V> Handles<K, V> {
    pub fn new(capacity: usize) -> Self {
        Self(Mutex::new(LruCache::new(NonZeroUsize::new(capacity).unwrap_or(NonZeroUsize::MIN))))
    }

    pub fn get_or_open(
        &self,
        key: K,
        open: impl FnOnce() -> io::Result<Option<V>>,
    ) -> io::Result<Option<Arc<V>>> {
        if let Some(found) = self.0.lock().get(&key) {
            return Ok(Some(found.clone()));
        }
        let Some(opened) = open()?.map(Arc::new) else { return Ok(None) };
        // Closing the last descriptor of an unlinked file is slow, so it happens outside the lock.
        let _displaced = self.0.lock().push(key, opened.clone());
        Ok(Some(opened))
    }

    pub fn forget(&self, key: K) {
        let _closed_outside_the_lock = self.0.lock().pop(&key);
    }

    /// An open file keeps its space after another daemon has evicted it.
    pub fn forget_if(&self, gone: impl Fn(&V) -> bool) {
        let open: Vec<_> = self.0.lock().iter().map(|(key, handle)| (*key, handle.clone())).collect();
        open.into_iter().filter(|(_, handle)| gone(handle)).for_each(|(key, _)| self.forget(key));
    }
}
