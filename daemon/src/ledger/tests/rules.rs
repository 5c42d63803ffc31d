//! Tests of the ledger's rules, one scenario for each.

use pb::Outcome::{NotFreed, Verified};

use super::*;
use crate::config::policy::Quota;

fn one_gpu() -> World {
    World::new(&["a"], Policy::default())
}

fn parked(world: &mut World, id: &str) {
    world.apply(Event::Park { id: id.into(), parking: Default::default() });
    world.apply(Event::Saved { id: id.into(), bytes: 1 });
    world.apply(reclaimed(id, Verified));
}

#[test]
fn learners_started_together_spread_over_equal_gpus() {
    let mut world = World::new(&["a", "b"], Policy::default());
    world.measured.devices.insert("b".into(), with_free(CAPACITY - 4096));
    world.measure();
    world.ask("1", 0, 1, 0);
    world.ask("2", 0, 1, 0);
    assert_eq!([world.get("1").devices, world.get("2").devices], [[gpu("a")], [gpu("b")]]);
}

#[test]
fn a_reservation_stays_until_the_memory_is_back() {
    let mut world = one_gpu();
    world.ask("1", 0, 1, 10);
    world.ask("2", 0, 1, 10);
    world.apply(destroy("1"));
    world.apply(reclaimed("1", NotFreed));
    assert_eq!((world.ledger.unreclaimed("a"), world.ledger.reserved("a")), (GIB, 10 * GIB));
    assert!(world.get("2").wait.unwrap().reason.contains("not freed yet"));
    world.apply(Event::Recovered { id: "1".into() });
    assert_eq!((world.ledger.unreclaimed("a"), world.state("2")), (0, Seen::Starting));
}

#[test]
fn room_counts_reservations_and_strangers_and_nothing_twice() {
    let mut world = one_gpu();
    world.set_free("a", 12);
    world.ask("held", 0, 1, 6);
    world.uses("held", "a", 5);
    world.ask("fits", 0, 1, 6);
    world.ask("waits", 0, 1, 1);
    assert_eq!([world.state("fits"), world.state("waits")], [Seen::Ready, Seen::Queued]);
    assert!(world.get("waits").wait.unwrap().reason.contains("other processes (4.0 GiB)"));
}

#[test]
fn users_take_turns() {
    let mut world = one_gpu();
    for (id, uid) in [("0", 1), ("1a", 1), ("1b", 1), ("1c", 1), ("2a", 2), ("2b", 2)] {
        world.ask(id, uid, 1, 16);
    }
    let order = ["0", "1a", "2a", "1b", "2b", "1c"];
    for (at, pair) in order.windows(2).enumerate() {
        assert_eq!(world.get("1c").wait.unwrap().position as usize, 5 - at);
        world.finish(pair[0]);
        assert_eq!(world.state(pair[1]), Seen::Starting);
    }
}

#[test]
fn a_large_request_claims_only_the_devices_that_it_needs() {
    let mut world = World::new(&["a", "b", "c"], Policy::default());
    for (id, gib) in [("on a", 2), ("on b", 4), ("on c", 6)] {
        world.ask(id, 1, 1, gib);
    }
    world.ask("large", 2, 2, 16);
    world.ask("small", 1, 1, 8);
    world.ask("smaller", 1, 1, 4);
    assert_eq!(world.get("small").devices[0].id, "c");
    assert_eq!(world.state("smaller"), Seen::Queued);
    world.finish("on a");
    world.finish("on b");
    assert_eq!([world.state("large"), world.state("smaller")], [Seen::Starting, Seen::Queued]);
}

#[test]
fn one_who_waits_for_their_own_quota_holds_no_one_up() {
    let quota = Quota { device_memory: Some(Size::Percent(50.0)), ..Default::default() };
    let mut world = World::new(&["a"], Policy { quota, ..Default::default() });
    world.ask("first", 1, 1, 6);
    world.ask("second", 1, 1, 6);
    world.ask("third", 1, 1, 1);
    assert_eq!(world.state("third"), Seen::Queued);
    world.ask("other", 2, 1, 8);
    assert_eq!([world.state("second"), world.state("other")], [Seen::Queued, Seen::Ready]);
    let refusal = world.ledger.apply(create("never", 1, None, world.terms(1, 9))).unwrap_err();
    assert!(refusal.message.contains("your quota is 8.0 GiB"));
}

#[test]
fn over_a_quota_only_a_learner_with_no_reservation_is_ended() {
    let quota = Quota { device_memory: Some(Size::Bytes(8 * GIB)), ..Default::default() };
    let mut world = World::new(&["a"], Policy { quota, ..Default::default() });
    world.ask("reserved", 1, 1, 6);
    world.ask("greedy", 1, 1, 0);
    world.uses("reserved", "a", 6);
    world.uses("greedy", "a", 3);
    assert_eq!(world.state("reserved"), Seen::Ready);
    assert_eq!(world.get("greedy").end.unwrap().used_bytes, Some(9 * GIB));
}

#[test]
fn for_a_waiter_no_more_idle_learners_are_parked_than_it_needs() {
    let timeout = Some(Duration::from_secs(10));
    let mut world =
        World::new(&["a"], Policy { idle_timeout_when_wanted: timeout, ..Default::default() });
    for (id, idle) in [("long", 30), ("short", 20), ("recent", 5)] {
        world.ask(id, 1, 1, 5);
        world.idles(id, idle);
    }
    world.ask("hopeless", 2, 1, 12);
    assert!(!world.measure().iter().any(|effect| matches!(effect, Effect::Save(..))));
    world.finish("hopeless");
    world.ask("waiter", 2, 1, 6);
    assert!(world.measure().contains(&Effect::Save("long".into(), timeout)));
    world.measure();
    world.apply(Event::Saved { id: "long".into(), bytes: 1 });
    assert_eq!(world.state("waiter"), Seen::Queued);
    world.apply(reclaimed("long", Verified));
    world.measure();
    assert_eq!(
        ["long", "short", "waiter"].map(|id| world.state(id)),
        [Seen::Parked, Seen::Ready, Seen::Starting]
    );
}

#[test]
fn a_snapshot_survives_a_failed_restore_and_a_long_queue() {
    let mut world = one_gpu();
    world.ask("1", 0, 1, 10);
    parked(&mut world, "1");
    world.apply(Event::Resume("1".into()));
    world.apply(Event::Failed { id: "1".into(), end: pb::End::new(Cause::Died, "") });
    world.apply(reclaimed("1", Verified));
    world.ask("2", 0, 1, 10);
    world.apply(Event::Resume("1".into()));
    let effects = world.apply(Event::Late("1".into()));
    assert!(effects.iter().any(|effect| matches!(effect, Effect::NotResumed(..))));
    assert_eq!((world.state("1"), world.get("1").parkings), (Seen::Parked, 1));
}

#[test]
fn ended_learners_are_not_remembered_without_bound() {
    let mut world = one_gpu();
    for id in (0..=ENDED_KEPT).map(|n| n.to_string()) {
        world.ask(&id, 0, 1, 0);
        world.finish(&id);
    }
    assert!(world.ledger.find("0", 0).is_err() && world.ledger.find("1", 0).is_ok());
}

#[test]
fn a_request_claims_no_gpu_that_strangers_keep_from_it() {
    let mut world = World::new(&["a", "b"], Policy::default());
    world.set_free("a", 15);
    world.ask("on b", 1, 1, 4);
    world.uses("on b", "b", 4);
    world.apply(create("alone", 2, None, Terms { exclusive: true, ..world.terms(1, 0) }));
    let all_of_a = Terms { want: Want::Exactly(vec![gpu("a")]), ..world.terms(1, 16) };
    world.apply(create("hopeless", 2, None, all_of_a));
    world.apply(destroy("on b"));
    world.ask("small", 0, 1, 1);
    world.ask("smaller", 0, 1, 1);
    assert!(["small", "smaller"].iter().all(|id| world.get(id).devices[0].id == "a"));
    world.set_free("b", 16);
    world.apply(reclaimed("on b", Verified));
    assert_eq!(world.get("alone").devices[0].id, "b");
}

#[test]
fn a_lost_gpu_takes_no_waiter_and_shrinks_no_quota() {
    let quota = Quota { device_memory: Some(Size::Percent(50.0)), ..Default::default() };
    let mut world = World::new(&["a"], Policy { quota, ..Policy::defaults(true) });
    world.measured.gpus = 2;
    world.ask("large", 1, 1, 0);
    world.uses("large", "a", 16);
    world.ask("waiter", 2, 1, 0);
    world.measured.devices.clear();
    world.measure();
    assert_eq!([world.state("large"), world.state("waiter")], [Seen::Ready, Seen::Queued]);
}

#[test]
fn only_a_small_and_brief_excess_over_a_limit_is_let_pass() {
    let quota = Quota { device_memory: Some(Size::Bytes(5 * GIB)), ..Default::default() };
    let ends_at = |excesses_mib: &[u64]| {
        let mut world = World::new(&["a"], Policy { quota, ..Default::default() });
        world.ask("limited", 0, 1, 4);
        world.ask("sibling", 0, 1, 0);
        world.uses("sibling", "a", 1);
        excesses_mib.iter().position(|mib| {
            world.measured.used.insert(("limited".into(), "a".into()), 4 * GIB + (mib << 20));
            world.measured.time += 1.0;
            world.measure();
            assert_eq!(world.state("sibling"), Seen::Ready);
            world.state("limited") == Seen::Draining
        })
    };
    assert_eq!(ends_at(&[512, 512, 512, 512, 0, 512, 512, 512, 512, 0]), None);
    assert_eq!(ends_at(&[1; 9]), Some(5));
    assert_eq!(ends_at(&[0, 513]), Some(1));
}
