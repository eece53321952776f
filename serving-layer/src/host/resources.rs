//! The memory of this process and the space on its disk.

use std::path::{Path, PathBuf};

use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

#[derive(Clone, Copy)]
pub(crate) struct Disk {
    pub(crate) free_bytes: u64,
    pub(crate) bytes: u64,
}

impl Disk {
    /// The file system that holds `folder`. sysinfo's list of disks leaves out those on a network.
    pub(crate) fn of(folder: &Path) -> Option<Self> {
        let space = rustix::fs::statvfs(folder).ok()?;
        let bytes = |blocks: u64| blocks.saturating_mul(space.f_frsize);
        Some(Self { free_bytes: bytes(space.f_bavail), bytes: bytes(space.f_blocks) })
    }
}

/// The memory that this process holds.
pub fn resident_bytes() -> Option<u64> {
    let (mut system, id) = (System::new(), sysinfo::get_current_pid().ok()?);
    let memory = ProcessRefreshKind::nothing().without_tasks().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[id]), false, memory);
    Some(system.process(id)?.memory())
}

/// What a process is given to work in.
#[derive(Clone)]
pub struct Resources {
    /// The data folder.
    pub folder: PathBuf,
    pub memory_limit: u64,
}

impl Resources {
    /// Adds the gauges that every process has. One that cannot be read is left out.
    pub fn register(&self, registry: &mut Registry) {
        let disk = Disk::of(&self.folder);
        for (name, help, value) in [
            ("resident_memory_bytes", "The memory that this process holds", resident_bytes()),
            ("memory_limit_bytes", "The value of --memory-limit", Some(self.memory_limit)),
            ("disk_free_bytes", "Free space on the data folder's disk", disk.map(|disk| disk.free_bytes)),
            ("disk_bytes", "The size of the data folder's disk", disk.map(|disk| disk.bytes)),
        ] {
            if let Some(value) = value {
                registry.register(name, help, ConstGauge::new(value));
            }
        }
    }
}
