//! Who is waiting for a stored call to finish.

use std::{sync::Arc, time::Duration};

use dashmap::DashMap;
use postern_broker::MessageId;
use postern_proto::tunnel::feed::Answer;
use tokio::{
    sync::{Notify, oneshot},
    time::sleep,
};

#[derive(Default)]
pub struct Waiters {
    /// Callers whose own request is being held open for the response.
    holders: DashMap<MessageId, oneshot::Sender<Answer>>,
    /// Those who are polling a receipt.
    watchers: DashMap<MessageId, Arc<Notify>>,
}

/// Runs on drop, so that a caller who hangs up leaves nothing behind.
struct Leave<F: Fn()>(F);

impl<F: Fn()> Drop for Leave<F> {
    fn drop(&mut self) {
        self.0();
    }
}

impl Waiters {
    /// The call's response, if it comes within `wait` and before `give_up`.
    pub async fn hold(&self, id: MessageId, wait: Duration, give_up: impl Future<Output = ()>) -> Option<Answer> {
        let (sender, mut answer) = oneshot::channel();
        self.holders.insert(id, sender);
        let _leave = Leave(|| drop(self.holders.remove(&id)));
        tokio::select! {
            answer = &mut answer => return answer.ok(),
            () = sleep(wait) => {}
            () = give_up => {}
        }
        // If a feed has just counted on this caller, the answer is one commit away. Otherwise this ends the wait.
        self.holders.remove(&id);
        answer.await.ok()
    }

    pub fn take_holder(&self, id: MessageId) -> Option<oneshot::Sender<Answer>> {
        self.holders.remove(&id).map(|(_, sender)| sender)
    }

    /// Repeats `look` whenever the call may have finished, until that gives something.
    pub async fn watch<T, F: Future<Output = Option<T>>>(&self, id: MessageId, look: impl Fn() -> F) -> T {
        let _leave = Leave(|| drop(self.watchers.remove_if(&id, |_, finished| Arc::strong_count(finished) == 1)));
        let finished = self.watchers.entry(id).or_default().clone();
        loop {
            let changed = finished.notified();
            if let Some(found) = look().await {
                return found;
            }
            changed.await;
        }
    }

    pub fn finished(&self, id: MessageId) {
        if let Some(finished) = self.watchers.get(&id) {
            finished.notify_waiters();
        }
    }
}
