//! Which of the deliveries that were sent ahead may start. Plain code: no I/O.

use std::collections::{BTreeSet, HashMap, VecDeque};

use postern_proto::tunnel::feed::Delivery;

#[derive(Default)]
struct Lane {
    started: BTreeSet<u64>,
    waiting: VecDeque<Delivery>,
    /// Failures that the gateway has yet to take back. Whatever arrives until then was sent in ignorance of them.
    failures: BTreeSet<u64>,
}

pub enum Step {
    Start(Delivery),
    Skip(u64),
}

#[derive(Default)]
pub struct Schedule {
    lanes: HashMap<u64, Lane>,
    pub steps: VecDeque<Step>,
}

impl Schedule {
    pub fn arrive(&mut self, delivery: Delivery) {
        if delivery.lane == 0 {
            return self.steps.push_back(Step::Start(delivery));
        }
        self.change(delivery.lane, |lane| lane.waiting.push_back(delivery));
    }

    /// `must_retry`: the delivery is not finished with, so those behind it must not run.
    pub fn finish(&mut self, lane: u64, sequence: u64, must_retry: bool) {
        self.change(lane, |lane| {
            if lane.started.remove(&sequence) && must_retry {
                lane.failures.insert(sequence);
            }
        });
    }

    pub fn taken_back(&mut self, lane: u64, sequence: u64) {
        self.change(lane, |lane| _ = lane.failures.remove(&sequence));
    }

    fn change(&mut self, id: u64, change: impl FnOnce(&mut Lane)) {
        let lane = self.lanes.entry(id).or_default();
        change(lane);
        if !lane.failures.is_empty() {
            self.steps.extend(lane.waiting.drain(..).map(|delivery| Step::Skip(delivery.run.sequence)));
        }
        while let Some(next) =
            lane.waiting.pop_front_if(|next| lane.started.first().is_none_or(|&oldest| oldest > next.after))
        {
            lane.started.insert(next.run.sequence);
            self.steps.push_back(Step::Start(next));
        }
        if lane.started.is_empty() && lane.failures.is_empty() {
            self.lanes.remove(&id);
        }
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use postern_proto::tunnel::feed::RunId;

    use super::*;

    fn arrive(schedule: &mut Schedule, lane: u64, sequence: u64, after: u64) {
        let (run, head, body) = (RunId { message: [0; 16], sequence }, Bytes::new(), Bytes::new());
        schedule.arrive(Delivery { run, lane, after, timeout: None, response_bytes_max: None, head, body });
    }

    /// Started deliveries as their sequence numbers, skipped ones as the negatives.
    fn steps(schedule: &mut Schedule) -> Vec<i64> {
        let number = |step| match step {
            Step::Start(delivery) => delivery.run.sequence as i64,
            Step::Skip(sequence) => -(sequence as i64),
        };
        schedule.steps.drain(..).map(number).collect()
    }

    #[test]
    fn writes_that_overlapped_run_side_by_side_and_later_ones_wait_for_them() {
        let mut schedule = Schedule::default();
        for (sequence, after) in [(1, 0), (2, 1), (3, 1), (4, 3)] {
            arrive(&mut schedule, 7, sequence, after);
        }
        arrive(&mut schedule, 8, 5, u64::MAX);
        assert_eq!(steps(&mut schedule), [1, 5]);
        schedule.finish(7, 1, false);
        assert_eq!(steps(&mut schedule), [2, 3]);
        schedule.finish(7, 3, false);
        assert!(steps(&mut schedule).is_empty());
        schedule.finish(7, 2, false);
        assert_eq!(steps(&mut schedule), [4]);
    }

    #[test]
    fn nothing_overtakes_a_failure_even_if_it_was_still_on_the_wire() {
        let mut schedule = Schedule::default();
        arrive(&mut schedule, 7, 1, u64::MAX);
        arrive(&mut schedule, 7, 2, u64::MAX);
        schedule.finish(7, 1, true);
        arrive(&mut schedule, 7, 3, u64::MAX);
        assert_eq!(steps(&mut schedule), [1, -2, -3]);
        schedule.taken_back(7, 1);
        arrive(&mut schedule, 7, 1, u64::MAX);
        assert_eq!(steps(&mut schedule), [1]);
    }
}
