//! The outcomes of finished deliveries that the gateway has not confirmed, so that a lost link repeats none of them.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use postern_broker::{Broker, store::Durability};
use postern_proto::{
    Span, Timestamp, api,
    tunnel::feed::{Answer, RunId, Source},
};

const PREFIX: &[u8] = b"journal/";
/// An entry is left over when its confirmation was lost. By then the gateway has long had it, or has let it expire.
const KEEP_FOR: Span = Span::days(30);
const SWEEP_EVERY: Duration = Duration::from_secs(3600);

pub struct Journal {
    broker: Broker,
    /// The keys that are in the store, and when each was written.
    written: Mutex<HashMap<Vec<u8>, Timestamp>>,
}

/// One message can reach this agent through several subscriptions, so the source is part of the key.
fn key(source: &Source, run: RunId) -> Vec<u8> {
    [PREFIX, &run.message, &run.sequence.to_be_bytes(), source.name().as_bytes()].concat()
}

impl Journal {
    pub async fn open(broker: Broker) -> anyhow::Result<Journal> {
        let read = |name: &[u8], value: Bytes| Ok(([PREFIX, name].concat(), postcard::take_from_bytes(&value)?.0));
        let written = Mutex::new(broker.scan_meta(PREFIX, read).await?.into_iter().collect());
        Ok(Journal { broker, written })
    }

    pub async fn recall(&self, source: &Source, run: RunId) -> Option<Answer> {
        let key = Some(key(source, run)).filter(|key| self.written.lock().contains_key(key))?;
        let stored = self.broker.meta(&key).await.ok()??;
        postcard::from_bytes::<(Timestamp, Answer)>(&stored).ok().map(|(_, answer)| answer)
    }

    /// Returns once the entry would survive the agent's death. It is synced a moment later: waiting for that would tie
    /// an ordered backlog to the disk's pace, and the gateway's own record is what acknowledges the call.
    pub async fn record(&self, source: &Source, run: RunId, answer: &Answer) {
        let (key, now) = (key(source, run), Timestamp::now());
        match self.broker.put_meta(vec![(key.clone(), Some(api::to_binary(&(now, answer))))], Durability::Written).await
        {
            Ok(()) => drop(self.written.lock().insert(key, now)),
            Err(problem) => tracing::error!("cannot journal an outcome, so a lost link may repeat it: {problem}"),
        }
    }

    pub fn forget(&self, source: &Source, run: RunId) {
        self.remove(self.written.lock().remove_entry(&key(source, run)).into_iter());
    }

    pub async fn sweep(self: Arc<Self>) {
        loop {
            let now = Timestamp::now();
            self.remove(self.written.lock().extract_if(|_, written| now - *written > KEEP_FOR));
            tokio::time::sleep(SWEEP_EVERY).await;
        }
    }

    fn remove(&self, entries: impl Iterator<Item = (Vec<u8>, Timestamp)>) {
        let removals: Vec<_> = entries.map(|(key, _)| (key, None)).collect();
        if !removals.is_empty() {
            drop(self.broker.put_meta(removals, Durability::Written));
        }
    }
}
