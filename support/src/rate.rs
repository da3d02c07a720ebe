use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

/// A limit on events a second.
#[derive(Debug)]
pub struct Rate {
    interval: Duration,
    /// When the next event would be due if all came evenly.
    next: Mutex<Instant>,
}

impl Rate {
    pub fn per_second(events: f64) -> Rate {
        Rate { interval: Duration::from_secs_f64(1.0 / events.max(1e-5)), next: Mutex::new(Instant::now()) }
    }

    /// Allows a burst of up to one second's worth.
    pub fn admit(&self) -> bool {
        let (now, mut next) = (Instant::now(), self.next.lock());
        let after = next.max(now) + self.interval;
        let admitted = after <= now + self.interval.max(Duration::from_secs(1));
        if admitted {
            *next = after;
        }
        admitted
    }

    /// Waits for a turn, with no burst.
    pub async fn pace(&self) {
        let turn = {
            let mut next = self.next.lock();
            // Timers fire up to 2 ms late, which must not lower a high rate.
            let turn = next.max(Instant::now() - Duration::from_millis(2));
            *next = turn + self.interval;
            turn
        };
        if turn > Instant::now() {
            sleep_until(turn).await;
        }
    }
}
