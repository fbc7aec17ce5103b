//! Whose task is next. Tenants take turns, and each tenant's own tasks go by priority and then by age.

use std::collections::HashMap;

use sqlx::FromRow;

use super::{Database, DeviceClass, Records, TaskRow, now};
use crate::engine;
use crate::engine::base::names::Named;
use crate::server::error::Result;

/// This counts the queued tasks of one tenant and priority.
#[derive(FromRow)]
struct QueueCount {
    tenant: String,
    last_turn: i64,
    priority: i64,
    queued: i64,
    /// This many of them come before the first task that is asked about.
    older: i64,
}

impl Database {
    /// Returns the id of the queued task whose turn it is on these devices, among those whose input is whole.
    pub async fn next_in_turn(&self, devices: &[DeviceClass]) -> Result<Option<String>> {
        self.next_queued(devices, false).await
    }

    /// Also considers the jobs whose checkpoint is open, each of which gets one attempt until it is complete.
    pub async fn next_to_start_early(&self, devices: &[DeviceClass]) -> Result<Option<String>> {
        self.next_queued(devices, true).await
    }

    async fn next_queued(&self, devices: &[DeviceClass], early: bool) -> Result<Option<String>> {
        let query = "SELECT id FROM (SELECT last_turn, (SELECT t.id FROM tasks t \
                     WHERE t.state = 'queued' AND t.tenant = n.name AND t.wanted_device IN ('auto', $1, $2) \
                     AND NOT EXISTS (SELECT 1 FROM task_waits w JOIN tasks a ON a.id = w.awaited_id \
                     WHERE w.task_id = t.id AND a.state IN ('queued', 'running')) \
                     AND NOT EXISTS (SELECT 1 FROM checkpoints c WHERE c.id = t.checkpoint_id \
                     AND c.state = 'open' AND t.attempt >= $3) \
                     ORDER BY t.priority, t.id LIMIT 1) AS id FROM tenants n) firsts \
                     WHERE id IS NOT NULL ORDER BY last_turn, id LIMIT 1";
        let name = |device: DeviceClass| devices.contains(&device).then(|| device.name());
        let query = sqlx::query_scalar(query).bind(name(DeviceClass::Cuda));
        let query = query.bind(name(DeviceClass::Cpu)).bind(i64::from(early));
        Ok(query.fetch_optional(&self.readers).await?)
    }

    /// Starts a new attempt at a task, if it is queued, and sends its tenant to the back.
    pub async fn claim(&self, id: &str, worker_id: &str, device: &str) -> Result<Option<TaskRow>> {
        // The tenant's row is locked before the task's, as in every other transaction.
        let mut transaction = self.begin().await?;
        let query = "UPDATE tenants SET last_turn = (SELECT MAX(last_turn) + 1 FROM tenants) \
                     WHERE name = (SELECT tenant FROM tasks WHERE id = $1)";
        sqlx::query(query).bind(id).execute(&mut *transaction).await?;
        let query = "UPDATE tasks SET state = 'running', attempt = attempt + 1, progress = 0, \
                     bytes_per_second = NULL, seconds_left = NULL, stage = NULL, worker_id = $1, \
                     device = CASE WHEN wanted_device = 'cpu' THEN 'cpu' ELSE $2 END, \
                     engine_version = $3, started_at = $4, renewed_at = $4 \
                     WHERE id = $5 AND state = 'queued' RETURNING *";
        let query = sqlx::query_as(query).bind(worker_id).bind(device).bind(engine::VERSION);
        let task = query.bind(now()).bind(id).fetch_all(&mut *transaction).await?.pop();
        if task.is_some() {
            transaction.commit().await?;
        }
        Ok(task)
    }
}

impl Records {
    /// Returns the position in the whole queue, from 1, of each queued task with an id from `first` to
    /// `last`. It assumes that every task suits every worker.
    pub async fn queue_positions(&self, first: &str, last: &str) -> Result<HashMap<String, u64>> {
        let (readers, tenant) = (&self.database.readers, &self.tenant.name);
        let query = "SELECT tenant, (SELECT last_turn FROM tenants WHERE name = tenant) AS last_turn, \
                     priority, COUNT(*) AS queued, COUNT(CASE WHEN id < $1 THEN 1 END) AS older \
                     FROM tasks WHERE state = 'queued' GROUP BY tenant, priority";
        let counts: Vec<QueueCount> = sqlx::query_as(query).bind(first).fetch_all(readers).await?;
        let (own, others): (Vec<_>, Vec<_>) =
            counts.iter().partition(|count| count.tenant == *tenant);
        let own_turn = own.first().map_or(0, |count| count.last_turn);
        // This counts each other tenant's tasks, and notes whether that tenant goes before this one in each
        // round.
        let mut rivals = HashMap::new();
        for count in others {
            rivals.entry(&count.tenant).or_insert((0, count.last_turn <= own_turn)).0 +=
                count.queued;
        }
        let query = "SELECT id, priority FROM tasks WHERE state = 'queued' AND tenant = $1 \
                     AND id BETWEEN $2 AND $3 ORDER BY id";
        let query = sqlx::query_as::<_, (String, i64)>(query).bind(tenant).bind(first).bind(last);
        let mut passed = HashMap::<i64, i64>::new();
        let position = |(id, priority): (String, i64)| {
            let before = |count: &&QueueCount| match count.priority.cmp(&priority) {
                std::cmp::Ordering::Less => count.queued,
                std::cmp::Ordering::Equal => count.older,
                std::cmp::Ordering::Greater => 0,
            };
            let passed = passed.entry(priority).or_default();
            let rounds = own.iter().map(before).sum::<i64>() + *passed;
            *passed += 1;
            let turns =
                |&(queued, goes_first): &(i64, bool)| queued.min(rounds + i64::from(goes_first));
            (id, (1 + rounds + rivals.values().map(turns).sum::<i64>()) as u64)
        };
        Ok(query.fetch_all(readers).await?.into_iter().map(position).collect())
    }
}
