//! Renders a status as OpenMetrics text. An unknown figure is left out, and never given as 0.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicU64;

use gpud_proto::v1::{self as pb, State};
use prometheus_client::metrics::{family::Family, gauge::Gauge};
use prometheus_client::registry::Registry;

use crate::telemetry::usage::{holds_memory, is_on_cpu, reserved};

const STATES: [State; 7] = [
    State::Queued,
    State::Starting,
    State::Ready,
    State::Busy,
    State::Parking,
    State::Parked,
    State::Draining,
];

type Labels = Vec<(&'static str, String)>;

struct Page(Registry);

pub fn render(status: &pb::Status) -> String {
    let mut page = Page(Registry::with_prefix("gpud"));
    page.daemon(status);
    page.devices(status);
    page.users(status);
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = prometheus_client::encoding::text::encode(&mut text, &page.0);
    text
}

fn with(labels: &Labels, more: &[(&'static str, &str)]) -> Labels {
    labels.iter().cloned().chain(more.iter().map(|&(key, value)| (key, value.into()))).collect()
}

fn device_labels(device: &pb::Device) -> [(&'static str, &str); 2] {
    [("device", &device.name), ("id", &device.id)]
}

impl Page {
    fn add(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels, Option<u64>)>,
    ) {
        let family = Family::<Labels, Gauge<u64, AtomicU64>>::default();
        for (labels, value) in series {
            value.map(|value| family.get_or_create(&labels).set(value));
        }
        self.0.register(name, help, family);
    }

    fn daemon(&mut self, status: &pb::Status) {
        let daemon = status.daemon.clone().unwrap_or_default();
        let flag = |is_set: bool| [(Labels::new(), Some(is_set.into()))];
        self.add("build_info", "The release", [(vec![("version", daemon.version)], Some(1))]);
        self.add("drained", "1 while no learner is admitted", flag(daemon.drain_reason.is_some()));
        self.add("driver_broken", "1 if NVML fails or hangs", flag(status.driver_error.is_some()));
    }

    fn devices(&mut self, status: &pb::Status) {
        let mut add = |name: &str, help, value: &dyn Fn(&pb::Device) -> Option<u64>| {
            let series = |device| (with(&Labels::new(), &device_labels(device)), value(device));
            self.add(&format!("device_{name}"), help, status.devices.iter().map(series));
        };
        add("up", "1 if it can be used", &|device| Some(device.error.is_none().into()));
        add("total_bytes", "Its capacity", &|device| device.total_bytes);
        add("used_bytes", "Memory in use by anyone", &|device| device.used_bytes);
        add("free_bytes", "Memory that a new learner could take", &|device| device.free_bytes);
        add("reserved_bytes", "Memory that is reserved", &|device| Some(device.reserved_bytes));
        add("unreclaimed_bytes", "Memory of ended learners that has not come back", &|device| {
            Some(device.unreclaimed_bytes)
        });
        add("unmanaged_bytes", "Memory of processes that gpud did not start", &|device| {
            device.used_bytes.filter(|_| device.id != gpud_proto::CPU)?;
            device.unmanaged.iter().map(|process| process.used_bytes).sum()
        });
        add("learners", "Learners that run on it", &|device| {
            let running = status.learners.iter().filter(|learner| holds_memory(learner));
            let devices = running.flat_map(|learner| &learner.devices);
            Some(devices.filter(|given| given.id == device.id).count() as u64)
        });
    }

    fn users(&mut self, status: &pb::Status) {
        let uids = status.learners.iter().map(|learner| learner.uid);
        let uids: BTreeSet<_> = uids.chain(status.handles.iter().map(|each| each.uid)).collect();
        let [mut counts, mut used, mut idle, mut reservations, mut handles] =
            std::array::from_fn(|_| Vec::new());
        for uid in uids {
            let name = crate::platform::users::name_or_number(uid);
            let user = vec![("user", name), ("uid", uid.to_string())];
            let learners = || status.learners.iter().filter(|learner| learner.uid == uid);
            let running = || learners().filter(|learner| holds_memory(learner));
            for state in STATES {
                let count = learners().filter(|learner| learner.state() == state).count() as u64;
                counts.push((with(&user, &[("state", &state.to_string())]), Some(count)));
            }
            for (kind, on_cpu) in [("gpu", false), ("cpu", true)] {
                // One that has no worker yet has no figure either, and holds nothing.
                let started = || running().filter(|l| l.pid.is_some() && is_on_cpu(l) == on_cpu);
                let waiting = started().filter(|learner| learner.state() == State::Ready);
                let labels = with(&user, &[("kind", kind)]);
                used.push((labels.clone(), started().map(|learner| learner.used_bytes).sum()));
                idle.push((labels, waiting.map(|learner| learner.used_bytes).sum()));
            }
            for device in &status.devices {
                let share = |learner: &pb::Learner| {
                    let given = learner.devices.iter().find(|given| given.id == device.id)?;
                    Some(reserved(learner, given, device.total_bytes))
                };
                let bytes = running().filter_map(share).reduce(u64::saturating_add);
                reservations.push((with(&user, &device_labels(device)), bytes));
            }
            let own = status.handles.iter().filter(|handle| handle.uid == uid);
            handles.push((user, Some(own.map(|handle| handle.nbytes).sum())));
        }
        self.add("user_learners", "Learners in each state", counts);
        self.add("user_used_bytes", "Memory that learners use", used);
        self.add("user_idle_bytes", "Memory of learners that are not in a call", idle);
        self.add("user_reserved_bytes", "Memory that learners have reserved", reservations);
        self.add("user_handle_bytes", "Host memory in handles", handles);
    }
}
