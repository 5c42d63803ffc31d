//! Tests of admission on unusual GPUs: with a display, without figures, or for one process only.

use super::*;

impl World {
    fn set_space(&mut self, free_gib: u64, display_gib: u64, unlisted_gib: u64) {
        let (display, unlisted) = (display_gib * GIB, unlisted_gib * GIB);
        let space = Space { display, unlisted, ..with_free(free_gib * GIB) };
        self.measured.devices.insert("a".into(), space);
        self.measure();
    }

    /// The spare GiB of the GPU "a".
    fn spare(&self) -> u64 {
        self.ledger.availability("a", |_| false).unwrap().spare / GIB
    }
}

#[test]
fn a_reservation_counts_once_where_learners_have_no_figures() {
    let mut world = World::new(&["a"], Policy::default());
    world.set_free("a", 14);
    world.ask("first", 0, 1, 6);
    world.set_free("a", 9);
    assert_eq!(world.spare(), 8);
    world.ask("second", 0, 1, 4);
    world.set_free("a", 6);
    assert_eq!(world.spare(), 4);
    world.finish("first");
    world.set_free("a", 11);
    assert_eq!(world.spare(), 10);
    // Growth beyond every reservation is someone else's.
    world.set_free("a", 3);
    assert_eq!(world.spare(), 3);
}

#[test]
fn a_learner_with_no_reservation_and_no_figure_uses_up_no_promise() {
    let mut world = World::new(&["a"], Policy::default());
    world.ask("reserved", 0, 1, 6);
    world.set_free("a", 14);
    world.ask("unbounded", 0, 1, 0);
    world.set_free("a", 10);
    assert_eq!(world.spare(), 6);
}

#[test]
fn the_whole_of_a_gpu_is_what_its_desktop_leaves_and_waits_only_for_jobs() {
    for (display, unlisted) in [(2, 0), (0, 4)] {
        let mut world = World::new(&["a"], Policy::default());
        world.set_space(8, display, unlisted);
        let memory = Some(Size::Percent(100.0));
        world.apply(create("all", 0, None, Terms { memory, exclusive: true, ..world.terms(1, 0) }));
        assert_eq!(world.state("all"), Seen::Queued);
        world.set_space(14, display, unlisted);
        assert_eq!(world.get("all").devices[0].limit_bytes, Some(14 * GIB));
    }
}

#[test]
fn a_display_that_grows_refuses_new_requests_and_drops_no_waiter() {
    let mut world = World::new(&["a"], Policy::default());
    world.set_space(8, 1, 0);
    world.ask("waiter", 0, 1, 14);
    world.set_space(12, 4, 0);
    let refusal = world.ledger.apply(create("new", 0, None, world.terms(1, 14))).unwrap_err();
    assert_eq!(refusal.message, "14.0 GiB cannot fit: a has 12.0 GiB beside its display");
    world.set_space(15, 1, 0);
    assert_eq!(world.state("waiter"), Seen::Starting);
}

#[test]
fn a_gpu_that_takes_one_process_makes_an_idle_learner_give_way() {
    let timeout = Some(Duration::from_secs(10));
    let policy = Policy { idle_timeout_when_wanted: timeout, ..Default::default() };
    let mut world = World::new(&["a"], policy);
    world.measured.single_process.insert("a".into(), false);
    world.measure();
    world.ask("first", 0, 1, 0);
    world.ask("second", 0, 1, 0);
    assert_eq!([world.state("first"), world.state("second")], [Seen::Ready, Seen::Queued]);
    // The first has no figure, and the driver lists it under a pid of the host's.
    world.measured.single_process.insert("a".into(), true);
    world.idles("first", 20);
    assert!(world.measure().contains(&Effect::Save("first".into(), timeout)));
}

#[test]
fn a_capped_learner_stays_over_its_limit_only_at_no_neighbours_cost() {
    for (neighbour_gib, state) in [(11, Seen::Ready), (12, Seen::Draining)] {
        let mut world = World::new(&["a"], Policy::default());
        world.ask("capped", 0, 1, 4);
        world.ask("neighbour", 0, 1, neighbour_gib);
        world.uses("neighbour", "a", 0);
        let held = 4 * GIB + (300 << 20);
        world.measured.capped.insert("capped".into());
        world.measured.used.insert(("capped".into(), "a".into()), held);
        world.measured.devices.insert("a".into(), with_free(16 * GIB - held));
        for _ in 0..9 {
            world.measured.time += 1.0;
            world.measure();
        }
        assert_eq!([world.state("capped"), world.state("neighbour")], [state, Seen::Ready]);
    }
}
