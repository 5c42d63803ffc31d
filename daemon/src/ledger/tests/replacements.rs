//! A learner gives up its name only to one that has been built.

use pb::Outcome::Verified;

use super::*;

/// A running learner "old" that has reserved `gib`, and a request "new" for its name.
fn replacing(gpus: &[&str], gib: u64) -> World {
    let mut world = World::new(gpus, Policy::default());
    world.apply(create("old", 0, Some("net"), world.terms(1, gib)));
    world.apply(started("old"));
    let (builder, patience) = (Some(Builder::Daemon), Some(Duration::ZERO));
    world.apply(create("new", 0, Some("net"), Terms { builder, patience, ..world.terms(1, gib) }));
    world
}

fn park_old(world: &mut World) -> Vec<Effect> {
    world.apply(Event::Saved { id: "old".into(), bytes: 1 });
    world.apply(reclaimed("old", Verified))
}

#[test]
fn a_replacement_waits_and_is_placed_by_the_memory_that_is_free_afterwards() {
    let mut world = replacing(&["a", "b"], 0);
    world.set_free("a", 1);
    world.set_free("b", 4);
    assert_eq!(world.state("new"), Seen::Queued);
    world.set_free("a", 8);
    assert!(park_old(&mut world).contains(&Effect::Launch("new".into())));
    assert_eq!(world.get("new").devices[0].id, "a");
}

#[test]
fn the_name_passes_only_when_the_new_learner_is_confirmed() {
    let mut world = replacing(&["a"], 12);
    park_old(&mut world);
    world.apply(started("new"));
    assert_eq!(world.get("net").id, "old");
    let effects = world.apply(Event::Confirm("new".into()));
    let [Effect::Finish(id, end)] = &effects[..] else { panic!("{effects:?}") };
    assert_eq!((id.as_str(), end.cause()), ("old", Cause::Replaced));
    assert_eq!(world.get("net").id, "new");
}

#[test]
fn a_confirmation_that_comes_after_a_destroy_replaces_nothing() {
    let mut world = replacing(&["a"], 12);
    park_old(&mut world);
    world.apply(destroy("new"));
    assert_eq!(world.apply(Event::Confirm("new".into())), []);
    assert_eq!(world.state("net"), Seen::Parked);
}

#[test]
fn a_learner_that_cannot_be_parked_runs_on_and_a_replacement_that_needs_its_room_is_refused() {
    for (gib, state) in [(4, Seen::Starting), (12, Seen::Ended)] {
        let mut world = replacing(&["a"], gib);
        world.apply(Event::NotSaved { id: "old".into(), reason: Some("a lock".into()) });
        assert_eq!((world.state("old"), world.state("new")), (Seen::Ready, state));
        let refusal = world.get("new").end.map(|end| end.message);
        assert!(refusal.is_none_or(|text| text.contains("a lock") && text.contains("destroy old")));
    }
}

#[test]
fn a_learner_that_the_last_daemon_was_building_is_not_adopted() {
    let mut world = World::new(&["a"], Policy::default());
    let terms = Terms { builder: Some(Builder::Daemon), ..world.terms(1, 0) };
    let Event::Create { learner, terms } = create("half", 0, None, terms) else { panic!() };
    world.apply(Event::Adopt { learner, terms, has_worker: true, has_snapshot: false });
    assert_eq!(world.state("half"), Seen::Draining);
}
