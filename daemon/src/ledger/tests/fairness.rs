//! Tests of requests that wait for their owner's own learners, and of quotas that are lowered.

use super::*;
use crate::config::policy::Quota;

fn with_quota(gib: u64) -> Event {
    let quota = Quota { device_memory: Some(Size::Bytes(gib * GIB)), ..Default::default() };
    Event::Configure(Arc::new(Policy { quota, ..Default::default() }))
}

/// Learners of one user, oldest first, each with its reservation and what it uses.
fn holding(learners: &[(u64, u64)]) -> World {
    let mut world = World::new(&["a"], Policy::default());
    for (id, &(reserved, used)) in learners.iter().enumerate() {
        world.ask(&id.to_string(), 1, 1, reserved);
        world.uses(&id.to_string(), "a", used);
    }
    world
}

fn survivors(world: &mut World) -> Vec<String> {
    (0..4).for_each(|_| drop(world.measure()));
    let running = world.ledger.learners().into_iter().filter(|each| each.end.is_none());
    running.map(|each| each.id).collect()
}

#[test]
fn who_waits_for_their_own_learner_holds_up_only_their_own_requests() {
    let mut world = holding(&[(10, 0)]);
    world.ask("large", 1, 1, 10);
    world.ask("small", 1, 1, 1);
    world.ask("another's", 2, 1, 4);
    assert_eq!([world.state("small"), world.state("another's")], [Seen::Queued, Seen::Ready]);
    assert!(world.get("large").wait.unwrap().reason.contains("your own learners, such as \"0\""));
    assert!(!world.get("small").wait.unwrap().reason.contains("your own"));
}

#[test]
fn once_their_own_learner_has_gone_they_are_not_starved() {
    let mut world = holding(&[(4, 0)]);
    world.ask("whole", 1, 1, 16);
    world.ask("early", 2, 1, 4);
    world.apply(destroy("0"));
    world.ask("late", 2, 1, 4);
    assert_eq!([world.state("early"), world.state("late")], [Seen::Ready, Seen::Queued]);
    world.apply(reclaimed("0", pb::Outcome::Verified));
    world.finish("early");
    assert_eq!([world.state("whole"), world.state("late")], [Seen::Starting, Seen::Queued]);
}

#[test]
fn they_claim_a_gpu_that_only_others_hold() {
    let mut world = World::new(&["a", "b"], Policy::default());
    world.ask("own", 1, 1, 8);
    world.ask("another's", 2, 1, 12);
    world.ask("waiter", 1, 1, 16);
    world.ask("small", 0, 1, 8);
    world.ask("smaller", 0, 1, 2);
    assert_eq!(world.get("small").devices[0].id, world.get("own").devices[0].id);
    assert_eq!(world.state("smaller"), Seen::Queued);
}

#[test]
fn they_do_not_keep_idle_learners_from_being_parked_for_others() {
    let timeout = Some(Duration::from_secs(10));
    let policy = Policy { idle_timeout_when_wanted: timeout, ..Default::default() };
    let mut world = World::new(&["a"], policy);
    world.ask("own", 1, 1, 9);
    world.ask("idle", 0, 1, 6);
    world.ask("stuck", 1, 1, 9);
    world.ask("another's", 2, 1, 6);
    world.idles("idle", 60);
    assert!(world.measure().contains(&Effect::Save("idle".into(), timeout)));
}

#[test]
fn a_lowered_quota_ends_only_what_is_over_it_newest_first() {
    for (learners, quota, expected) in [
        (&[(0, 6), (0, 2), (0, 2)][..], 8, &["0", "1"][..]),
        (&[(0, 6), (0, 6), (0, 1)], 8, &["0", "2"]),
        (&[(0, 10), (0, 1)], 8, &["1"]),
        (&[(0, 1), (8, 8), (0, 1)], 4, &["1"]),
        (&[(0, 7), (6, 0)], 10, &["1"]),
        (&[(0, 3), (0, 3), (6, 0)], 10, &["0", "2"]),
        (&[(0, 4), (0, 4)], 8, &["0", "1"]),
    ] {
        let mut world = holding(learners);
        world.apply(with_quota(quota));
        assert_eq!(survivors(&mut world), expected, "{learners:?}");
    }
}

#[test]
fn under_a_quota_that_was_met_the_learner_that_outgrows_it_ends() {
    let mut world = holding(&[(0, 1), (0, 2)]);
    world.apply(with_quota(8));
    world.measure();
    world.uses("0", "a", 7);
    assert_eq!(survivors(&mut world), ["1"]);
}
