use std::collections::BTreeMap;

use bytes::Bytes;
use parking_lot::Mutex;

use super::{Batch, Durability, Store, StoreError, StoreResult, Visitor};

/// A store for tests, which can be made to fail or to fill up.
#[derive(Default)]
pub struct MemoryStore {
    entries: Mutex<BTreeMap<Vec<u8>, Bytes>>,
    condition: Mutex<Condition>,
}

#[derive(Default)]
struct Condition {
    failing: bool,
    full: bool,
}

impl MemoryStore {
    pub fn set_failing(&self, failing: bool) {
        self.condition.lock().failing = failing;
    }

    pub fn set_full(&self, full: bool) {
        self.condition.lock().full = full;
    }

    /// The bytes of the values whose keys start with `prefix`.
    pub fn bytes_under(&self, prefix: &[u8]) -> usize {
        self.entries.lock().iter().filter(|(key, _)| key.starts_with(prefix)).map(|(_, value)| value.len()).sum()
    }
}

impl Store for MemoryStore {
    fn commit(&self, batch: Batch, _: Durability) -> StoreResult<()> {
        self.reopen()?;
        let mut entries = self.entries.lock();
        for (key, value) in batch {
            match value {
                Some(value) => entries.insert(key, value),
                None => entries.remove(&key),
            };
        }
        Ok(())
    }

    fn get(&self, key: &[u8]) -> StoreResult<Option<Bytes>> {
        Ok(self.entries.lock().get(key).cloned())
    }

    fn scan(&self, prefix: &[u8], from: &[u8], visit: Visitor<'_>) -> StoreResult<()> {
        let entries = self.entries.lock().clone();
        for (key, value) in entries.range(prefix.max(from).to_vec()..).take_while(|(key, _)| key.starts_with(prefix)) {
            if !visit(key, value.clone())? {
                break;
            }
        }
        Ok(())
    }

    fn reopen(&self) -> StoreResult<()> {
        if self.condition.lock().failing { Err(StoreError("the store is set to fail".into())) } else { Ok(()) }
    }

    fn maintain(&self, _: u64) -> StoreResult<()> {
        Ok(())
    }

    fn free_bytes(&self) -> StoreResult<u64> {
        Ok(if self.condition.lock().full { 0 } else { u64::MAX })
    }
}
