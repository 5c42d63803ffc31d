//! Random histories. Grants are counted from the announcements alone, not by the ledger's arithmetic.

use std::collections::BTreeSet;

use proptest::prelude::*;

use super::*;
use crate::config::policy::Quota;
use crate::ledger::Protection;

const GPUS: [&str; 3] = ["a", "b", "c"];

type Numbers = (u8, usize, u8);

fn history() -> impl Strategy<Value = Vec<Numbers>> {
    prop::collection::vec((0..82_u8, any::<usize>(), any::<u8>()), 0..200)
}

/// Ids that are made are unique. Ids that are used are mostly live, in any state.
fn event(world: &mut World, step: usize, (kind, a, b): Numbers) -> Event {
    let live: Vec<_> = world.ledger.live.keys().cloned().collect();
    let id = live.get(a % (live.len() + 1)).cloned().unwrap_or((a % (step + 1)).to_string());
    let (uid, device) = (a as u32 % 3, GPUS[a % 3]);
    match kind {
        0..=1 => open(uid),
        2 if b < 100 => Event::EndSession(format!("s{uid}")),
        2..=14 => {
            let mut terms = world.terms(1 + usize::from(b % 5 == 0), u64::from(b % 18));
            if b % 7 == 0 {
                terms.want = Want::Exactly(vec![gpu(device)]);
            }
            (terms.exclusive, terms.shares_name) = (b % 11 == 0, b > 200);
            terms.on_demand = a % 5 < 2;
            terms.patience = (b % 13 == 0).then_some(Duration::ZERO);
            let name = [None, Some("x"), None, Some("y")][a % 4];
            let mut event = create(&step.to_string(), uid, name, terms);
            if let Event::Create { learner, .. } = &mut event {
                learner.recovery = (b % 2 == 0).then(Default::default);
            }
            event
        }
        15..=22 => started(&id),
        23 => Event::Confirm(id),
        24 if b < 128 => Event::Expire(format!("s{uid}")),
        24 => Event::Finish { id, end: pb::End::new(Cause::Destroyed, "") },
        25 => Event::Activity { id, busy: b > 100 },
        26..=29 => destroy(&id),
        30..=39 => {
            reclaimed(&id, if b < 40 { pb::Outcome::NotFreed } else { pb::Outcome::Verified })
        }
        40..=43 => Event::Park { id, parking: Default::default() },
        44..=48 => Event::Saved { id, bytes: 1 },
        49 => Event::NotSaved { id, reason: None },
        50..=53 => Event::Resume(id),
        54 => Event::Withdraw(id),
        74..=77 => {
            Event::Protect { id, news: Protection::Saved { time: 0.0, bytes: 1, lacks: None } }
        }
        55 | 78..=79 => Event::Failed { id, end: pb::End::new(Cause::Died, "") },
        56 => Event::Late(id),
        57 => Event::Drain { reason: (b < 80).then(String::new), by_uid: None },
        58 => Event::StoreHandle(pb::Handle {
            id: step.to_string(),
            session: format!("s{uid}"),
            uid,
            ..Default::default()
        }),
        59..=61 => {
            let space = with_free(u64::from(b % 17) * GIB);
            world.measured.devices.insert(device.into(), space);
            world.measured.used.insert((id.clone(), device.into()), u64::from(b % 5) * GIB);
            world.idles(&id, b.into());
            Event::Measured(world.measured.clone())
        }
        62..=70 => Event::Demand { id, is_fixed: b < 128 },
        71 => Event::DropDemand(id),
        72..=73 => Event::Measured(Measurement { on_gpus: [id].into(), ..world.measured.clone() }),
        _ => Event::Recovered {
            id: world.ledger.not_freed.first().map_or(id, |d| d.info.id.clone()),
        },
    }
}

/// What a supervisor would know: the workers that exist, and the grants that are out.
#[derive(Default)]
struct Books {
    views: BTreeMap<String, pb::Learner>,
    /// By id: the learner as it was launched, and whether it has been told to end.
    workers: BTreeMap<String, (pb::Learner, bool)>,
    not_freed: Vec<pb::Learner>,
    /// The learners that a process waits in for an answer to a demand.
    demanding: BTreeSet<String>,
    /// Those that took a GPU without asking, which no rule can keep from an exclusive one.
    has_intruder: bool,
}

impl Books {
    fn apply(&mut self, world: &mut World, event: Event) {
        match &event {
            Event::Reclaimed { id, receipt } if self.workers.get(id).is_some_and(|w| w.1) => {
                let (grant, _) = self.workers.remove(id).unwrap();
                self.not_freed
                    .extend(Some(grant).filter(|_| receipt.outcome() == pb::Outcome::NotFreed));
            }
            Event::Demand { id, .. } => self.demanding.extend([id.clone()]),
            Event::DropDemand(id) => drop(self.demanding.remove(id)),
            Event::Measured(measured) => {
                let is_unclaimed = |id| self.views.get(id).is_some_and(|l| !l.offered.is_empty());
                self.has_intruder |= measured.on_gpus.iter().any(is_unclaimed);
            }
            Event::Recovered { id } => {
                self.not_freed
                    .iter()
                    .position(|debt| debt.id == *id)
                    .map(|at| self.not_freed.remove(at));
            }
            _ => {}
        }
        for effect in world.ledger.apply(event).unwrap_or_default() {
            match effect {
                Effect::Announce(event) => {
                    self.views.extend(event.learner.map(|l| (l.id.clone(), l)))
                }
                Effect::Launch(id) => {
                    let grant = (self.views[&id].clone(), false);
                    assert!(self.workers.insert(id, grant).is_none(), "one worker at a time");
                }
                Effect::Answer(id, answer) => {
                    self.demanding.remove(&id);
                    if answer.is_ok() {
                        let (grant, is_ending) = self.workers.get_mut(&id).unwrap();
                        let now = self.views[&id].clone();
                        assert!(!*is_ending && !now.devices.is_empty());
                        assert!(grant.devices.is_empty() || grant.devices == now.devices, "once");
                        *grant = now;
                    }
                }
                Effect::Reclaim(id) => {
                    self.demanding.remove(&id);
                    let is_ending = &mut self.workers.get_mut(&id).unwrap().1;
                    assert!(!std::mem::replace(is_ending, true), "reclaimed once");
                }
                _ => {}
            }
        }
        self.check(&world.ledger);
    }

    fn check(&self, ledger: &Ledger) {
        for device in GPUS {
            let grants = self.workers.values().map(|(grant, _)| grant).chain(&self.not_freed);
            let on_it = grants
                .filter_map(|l| Some((l.exclusive, l.devices.iter().find(|d| d.id == device)?)));
            let on_it: Vec<_> = on_it.collect();
            let granted: u64 = on_it.iter().filter_map(|(_, grant)| grant.limit_bytes).sum();
            assert!(granted <= CAPACITY);
            assert_eq!(granted, ledger.reserved(device));
            let is_shared = on_it.len() > 1 && on_it.iter().any(|(exclusive, _)| *exclusive);
            assert!(!is_shared || self.has_intruder);
        }
        assert!(ledger.effects.is_empty());
        assert!(ledger.handles().all(|handle| ledger.sessions.contains_key(&handle.session)));
        for learner in ledger.live.values() {
            let is_queued = learner.turn().is_some();
            assert_eq!(learner.demand.is_some(), self.demanding.contains(&learner.info.id));
            assert!(learner.info.offered.is_empty() || learner.info.devices.is_empty());
            let is_held_up = learner.wants_only_a_worker() && learner.info.wait.is_some();
            assert!(!is_held_up || ledger.drain_reason.is_some(), "it starts at once");
            let awaits_namesake = ledger.namesakes(learner).any(Learner::is_leaving);
            assert!(is_queued || learner.info.wait.is_none());
            assert!(!is_queued || awaits_namesake || learner.info.wait.is_some(), "told why");
            let is_draining = matches!(learner.state, State::Draining(_));
            assert!(is_draining || ledger.sessions.contains_key(&learner.info.session));
        }
    }

    /// Lets every worker finish, and returns whether there was any.
    fn finish_all(&mut self, world: &mut World) -> bool {
        let ids: BTreeSet<_> = self.workers.keys().cloned().collect();
        for id in &ids {
            self.apply(world, destroy(id));
            self.apply(world, reclaimed(id, pb::Outcome::Verified));
        }
        let not_freed = self.not_freed.clone();
        not_freed
            .iter()
            .for_each(|debt| self.apply(world, Event::Recovered { id: debt.id.clone() }));
        !ids.is_empty() || !not_freed.is_empty()
    }
}

fn after(numbers: Vec<Numbers>, has_quota: bool) -> (World, Books) {
    let device_memory = has_quota.then_some(Size::Bytes(24 * GIB));
    let policy = Policy {
        idle_timeout: Some(Duration::from_secs(200)),
        idle_timeout_when_wanted: Some(Duration::from_secs(20)),
        quota: Quota { device_memory, ..Default::default() },
        ..Policy::defaults(has_quota)
    };
    let (mut world, mut books) = (World::new(&GPUS, policy), Books::default());
    for (step, numbers) in numbers.into_iter().enumerate() {
        let event = event(&mut world, step, numbers);
        books.apply(&mut world, event);
    }
    (world, books)
}

proptest! {
    #[test]
    fn grants_never_exceed_capacity_and_each_is_released_once(numbers in history(), has_quota: bool) {
        let (mut world, mut books) = after(numbers, has_quota);
        books.apply(&mut world, Event::Stop);
        prop_assert!(books.workers.values().all(|(_, is_ending)| *is_ending));
        books.finish_all(&mut world);
        prop_assert!(world.ledger.holds_nothing());
        prop_assert!(GPUS.iter().all(|device| world.ledger.reserved(device) == 0));
    }

    #[test]
    fn every_waiter_is_answered_once_the_holders_finish(numbers in history(), has_quota: bool) {
        let (mut world, mut books) = after(numbers, has_quota);
        books.apply(&mut world, Event::Drain { reason: None, by_uid: None });
        books.apply(&mut world, Event::Measured(World::new(&GPUS, Policy::default()).measured));
        while books.finish_all(&mut world) {}
        prop_assert!(world.ledger.learners().iter().all(|learner| learner.state() == Seen::Parked));
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(16))]

    #[test]
    fn a_stream_of_small_requests_starves_no_large_one(small in prop::collection::vec((1..3_u32, 0..9_u64), 60)) {
        let mut world = World::new(&GPUS, Policy::default());
        let mut running = VecDeque::new();
        for (step, (uid, gib)) in small.into_iter().enumerate() {
            world.ask(&step.to_string(), uid, 1, gib);
            if step == 10 {
                world.ask("large", 0, 2, 16);
            }
            let admitted = world.ledger.learners().into_iter().filter(|l| !l.devices.is_empty());
            let new: Vec<_> = admitted.map(|l| l.id).filter(|id| !running.contains(id)).collect();
            running.extend(new);
            if step > 10 {
                running.pop_front().into_iter().for_each(|oldest| world.finish(&oldest));
            }
        }
        prop_assert_ne!(world.state("large"), Seen::Queued);
    }
}
