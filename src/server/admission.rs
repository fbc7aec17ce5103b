//! Shares out the memory and the threads that requests use.
//!
//! Three eighths of the memory are for transfers, whose buffers are known beforehand. As much is for
//! parsing, which claims as it goes. Those who hold some of that and wait for more could wait for
//! each other, so one at a time may overdraw it. That also lets through what is larger than the whole.
//! The last quarter is left for that request, for connections, and for what the allocator has not
//! yet given back.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::error::{Refusal, Result};
use crate::engine::base::lock;

/// Memory is counted in units of this size. A request's first unit comes with its connection.
const UNIT_BYTES: u64 = 64 << 10;
/// An open connection may buffer this much.
pub const CONNECTION_BYTES: u64 = 128 << 10;
const MAX_CONNECTIONS: u64 = 10_000;
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(10);
/// A request waits one more second for each time that it has uploaded this much, since it would have to
/// send it again.
const BYTES_PER_SECOND_WAITED: u64 = 8 << 20;

/// Each kind of blocking work has threads of its own, so that a slow kind holds up no other.
#[derive(Clone, Copy, PartialEq)]
pub enum WorkKind {
    StoredHeaders,
    SourceHeaders,
    /// Reading from the Hub may wait minutes for a rate limit.
    HubHeaders,
    Report,
    /// Unpacking, hashing and fetching read much and keep nothing.
    WholeFiles,
}

/// Each kind of work may use this many threads, in the order of the variants.
const THREAD_SLOTS: [u64; 5] = [4, 4, 4, 2, 16];

/// A pool serves in order of arrival, but gives no tenant more than three quarters.
struct Pool {
    all: Arc<Semaphore>,
    share: u32,
    tenants: Mutex<HashMap<String, Arc<Semaphore>>>,
}

pub struct Permit {
    _permits: [Option<OwnedSemaphorePermit>; 2],
}

impl Pool {
    fn new(size: u64) -> Self {
        let size = size.min(u32::MAX.into());
        let (all, share) = (Arc::new(Semaphore::new(size as usize)), (size * 3 / 4).max(1) as u32);
        Self { all, share, tenants: Mutex::default() }
    }

    /// Waits forever if `count` exceeds a tenant's share.
    async fn take(&self, tenant: &str, count: u64) -> Permit {
        let Some(count) = u32::try_from(count).ok().filter(|&count| count <= self.share) else {
            return std::future::pending().await;
        };
        let new_share = || Arc::new(Semaphore::new(self.share as usize));
        let share = lock(&self.tenants).entry(tenant.to_owned()).or_insert_with(new_share).clone();
        let of_share = share.acquire_many_owned(count).await.ok();
        Permit { _permits: [of_share, self.all.clone().acquire_many_owned(count).await.ok()] }
    }
}

pub struct Admission {
    transfers: Pool,
    parsing: Pool,
    overdraft: Pool,
    threads: [Pool; 5],
    /// Further connections wait to be accepted.
    pub max_connections: usize,
}

impl Admission {
    pub fn new(memory_bytes: u64) -> Self {
        let units = memory_bytes / UNIT_BYTES * 3 / 8;
        Self {
            transfers: Pool::new(units),
            parsing: Pool::new(units),
            overdraft: Pool::new(1),
            threads: THREAD_SLOTS.map(Pool::new),
            max_connections: (memory_bytes / CONNECTION_BYTES).min(MAX_CONNECTIONS) as usize,
        }
    }
}

/// A ticket holds one request's claims on the pools, until they are released or it is dropped.
pub struct Ticket {
    admission: Arc<Admission>,
    tenant: String,
    never_times_out: bool,
    transfer: Mutex<Claims>,
    parsing: Mutex<Claims>,
    received_bytes: AtomicU64,
}

#[derive(Default)]
struct Claims {
    held: Vec<Permit>,
    granted_units: u64,
    wanted_bytes: u64,
}

impl Claims {
    fn grant(&mut self, held: Permit, units: u64) {
        self.held.push(held);
        self.granted_units = self.granted_units.saturating_add(units);
    }
}

impl Ticket {
    pub fn new(admission: Arc<Admission>, tenant: String) -> Self {
        let (transfer, parsing, received_bytes) = Default::default();
        Self { admission, tenant, never_times_out: false, transfer, parsing, received_bytes }
    }

    /// Makes the ticket wait as long as it takes. This suits accepted work, which no client can send again.
    pub fn without_timeout(self) -> Self {
        Self { never_times_out: true, ..self }
    }

    async fn wait_for<T>(&self, what: &str, taken: impl Future<Output = T>) -> Result<T> {
        if self.never_times_out {
            return Ok(taken.await);
        }
        let earned = self.received_bytes.load(Ordering::Relaxed) / BYTES_PER_SECOND_WAITED;
        let waited = tokio::time::timeout(ADMISSION_TIMEOUT + Duration::from_secs(earned), taken);
        let message = || format!("the server has no {what} free; try again shortly");
        waited.await.map_err(|_| Refusal::Overloaded.because(message()))
    }

    pub fn count_received(&self, bytes: u64) {
        self.received_bytes.fetch_add(bytes, Ordering::Relaxed);
    }

    pub async fn thread_slot(&self, work: WorkKind) -> Result<Permit> {
        let thread_slot = self.admission.threads[work as usize].take(&self.tenant, 1);
        self.wait_for("thread for such work", thread_slot).await
    }

    /// Makes sure of so many bytes of buffers in all. A smaller claim is given up before the wait, or
    /// those who hold one could wait for each other.
    pub async fn claim_transfer(&self, bytes: u64) -> Result<()> {
        let pool = &self.admission.transfers;
        let units = (bytes / UNIT_BYTES).min(pool.share.into());
        if units > lock(&self.transfer).granted_units {
            *lock(&self.transfer) = Claims::default();
            let held = self.wait_for(MEMORY, pool.take(&self.tenant, units)).await?;
            lock(&self.transfer).grant(held, units);
        }
        Ok(())
    }

    /// Adds so many bytes to what it has claimed for parsing.
    pub async fn claim_parsing(&self, bytes: u64) -> Result<()> {
        let units = {
            let mut claims = lock(&self.parsing);
            claims.wanted_bytes = claims.wanted_bytes.saturating_add(bytes);
            (claims.wanted_bytes / UNIT_BYTES).saturating_sub(claims.granted_units)
        };
        if units > 0 {
            let taken = async {
                tokio::select! {
                    biased;
                    held = self.admission.parsing.take(&self.tenant, units) => (held, units),
                    held = self.admission.overdraft.take(&self.tenant, 1) => (held, u64::MAX),
                }
            };
            let (held, units) = self.wait_for(MEMORY, taken).await?;
            lock(&self.parsing).grant(held, units);
        }
        Ok(())
    }

    pub fn release_parsing(&self) {
        *lock(&self.parsing) = Claims::default();
    }

    pub fn release_all(&self) {
        self.release_parsing();
        *lock(&self.transfer) = Claims::default();
    }
}

const MEMORY: &str = "memory (--max-memory-bytes)";

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn transfers_that_all_want_more_do_not_wait_for_each_other() {
        // Transfers get 8 of these units, and one tenant 6 of those.
        let admission = Arc::new(Admission::new(22 * UNIT_BYTES));
        let tickets = ["a", "b"].map(|tenant| Ticket::new(admission.clone(), tenant.into()));
        for ticket in &tickets {
            ticket.claim_transfer(4 * UNIT_BYTES).await.unwrap();
        }
        let growing =
            tickets.map(|ticket| async move { ticket.claim_transfer(6 * UNIT_BYTES).await });
        futures::future::try_join_all(growing).await.unwrap();
    }
}
