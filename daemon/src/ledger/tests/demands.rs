//! Learners that start with no GPU, and demand one later.

use super::*;
use crate::config::policy::Quota;

fn demand(id: &str, is_fixed: bool) -> Event {
    Event::Demand { id: id.into(), is_fixed }
}

fn refusal(effects: Vec<Effect>) -> Option<String> {
    effects.into_iter().find_map(|effect| match effect {
        Effect::Answer(_, Err(fault)) => Some(fault.message),
        _ => None,
    })
}

impl World {
    fn offer(&mut self, id: &str, uid: u32, gib: u64) {
        self.apply(create(id, uid, None, Terms { on_demand: true, ..self.terms(1, gib) }));
        self.apply(started(id));
    }

    fn gpu_of(&self, id: &str) -> Option<String> {
        self.get(id).devices.pop().map(|device| device.id)
    }

    fn park_and_resume(&mut self, id: &str) {
        self.apply(Event::Park { id: id.into(), parking: Default::default() });
        self.apply(Event::Saved { id: id.into(), bytes: 1 });
        self.apply(reclaimed(id, pb::Outcome::Verified));
        self.apply(Event::Resume(id.into()));
    }
}

#[test]
fn an_offer_keeps_no_one_out_and_a_demand_waits_its_turn() {
    let mut world = World::new(&["a"], Policy::default());
    world.offer("book", 1, 10);
    world.apply(create("alone", 2, None, Terms { exclusive: true, ..world.terms(1, 0) }));
    assert_eq!((world.state("alone"), world.ledger.reserved("a")), (Seen::Starting, 0));
    world.ask("earlier", 0, 1, 10);
    world.apply(demand("book", false));
    world.apply(Event::Activity { id: "book".into(), busy: true });
    assert_eq!(world.get("book").wait.unwrap().position, 2);
    world.finish("alone");
    assert_eq!((world.gpu_of("earlier"), world.gpu_of("book")), (Some("a".into()), None));
    world.finish("earlier");
    assert_eq!((world.state("book"), world.ledger.reserved("a")), (Seen::Busy, 10 * GIB));
    world.park_and_resume("book");
    assert_eq!((world.state("book"), world.ledger.reserved("a")), (Seen::Starting, 0));
}

#[test]
fn offers_are_spread_and_only_a_fixed_demand_must_keep_its_own() {
    let mut world = World::new(&["a", "b"], Policy::default());
    ["fixed", "other", "free"].into_iter().for_each(|id| world.offer(id, 1, 4));
    let offered = |id| world.get(id).offered.remove(0).id;
    assert_eq!(["fixed", "other", "free"].map(offered), ["a", "b", "a"]);
    world.set_free("a", 1);
    world.apply(demand("fixed", true));
    world.apply(demand("free", false));
    assert_eq!((world.gpu_of("fixed"), world.gpu_of("free")), (None, Some("b".into())));
}

#[test]
fn a_quota_a_timeout_and_a_drain_apply_to_the_demand_alone() {
    let quota = Quota { device_memory: Some(Size::Bytes(8 * GIB)), ..Default::default() };
    let mut world = World::new(&["a"], Policy { quota, ..Policy::default() });
    world.ask("first", 1, 1, 8);
    world.offer("book", 1, 4);
    world.apply(demand("book", false));
    assert!(refusal(world.apply(Event::Late("book".into()))).unwrap().contains("your quota"));
    assert_eq!((world.state("book"), world.get("book").wait), (Seen::Ready, None));

    world.finish("first");
    world.apply(Event::Drain { reason: Some("repairs".into()), by_uid: None });
    world.park_and_resume("book");
    assert_eq!(world.state("book"), Seen::Starting);
    assert!(refusal(world.apply(demand("book", false))).unwrap().contains("stays parked"));
    world.apply(reclaimed("book", pb::Outcome::Verified));
    assert_eq!(world.state("book"), Seen::Parked);
}

#[test]
fn an_idle_learner_is_parked_for_a_demand() {
    let idle_timeout_when_wanted = Some(Duration::from_secs(5));
    let mut world = World::new(&["a"], Policy { idle_timeout_when_wanted, ..Policy::default() });
    world.ask("idle", 1, 1, 12);
    world.offer("book", 2, 12);
    world.idles("idle", 9);
    world.measure();
    assert_eq!(world.state("idle"), Seen::Ready);
    world.apply(demand("book", false));
    world.measure();
    assert_eq!(world.state("idle"), Seen::Parking);
}

#[test]
fn a_learner_that_is_seen_on_a_gpu_holds_it_and_reserves_only_what_is_spare() {
    let mut world = World::new(&["a"], Policy::default());
    for id in ["first", "second"] {
        world.offer(id, 1, 10);
        world.measured.on_gpus.insert(id.into());
        world.uses(id, "a", 1);
        assert_eq!((world.gpu_of(id), world.ledger.reserved("a")), (Some("a".into()), 10 * GIB));
    }
}
