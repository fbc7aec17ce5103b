//! Takes work away from processes that have fallen silent.

use std::collections::HashMap;

use crate::server::error::Result;
use crate::server::node::Node;
use crate::server::store::Renewal;

const CHECKS_IN_A_LEASE: u32 = 4;

/// This counts the checks in a row at which a lease was not renewed. Counting, and not timing, makes it
/// immune to hosts' clocks, and to an outage of the database, during which nobody could renew.
#[derive(Default)]
struct MissedRenewals(HashMap<Renewal, u32>);

impl MissedRenewals {
    fn overdue(&mut self, seen: Vec<Renewal>) -> Vec<Renewal> {
        let count = |renewal| {
            let checks = self.0.get(&renewal).map_or(0, |checks| checks + 1);
            (renewal, checks)
        };
        self.0 = seen.into_iter().map(count).collect();
        self.0
            .iter()
            .filter(|(_, checks)| **checks >= CHECKS_IN_A_LEASE)
            .map(|(renewal, _)| renewal.clone())
            .collect()
    }
}

#[derive(Default)]
pub struct Leases {
    tasks: MissedRenewals,
    workers: MissedRenewals,
    blob_owners: MissedRenewals,
}

impl Leases {
    pub async fn expire(&mut self, node: &Node) -> Result<()> {
        let database = &node.database;
        for task in self.tasks.overdue(database.running_tasks().await?) {
            tracing::warn!(job.id = task.id, "its worker has fallen silent");
            database.requeue_crashed(&task).await?;
            node.metrics.expired_leases.inc();
            node.announce_change();
        }
        for worker in self.workers.overdue(database.worker_renewals().await?) {
            database.remove_worker(&worker.id).await?;
        }
        for owner in self.blob_owners.overdue(database.blob_owners().await?) {
            database.give_up_blobs_of(&owner.id).await?;
        }
        Ok(())
    }
}
