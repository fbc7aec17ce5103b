//! How jobs are planned, queued, judged and compared.

mod batches;
mod comparisons;
mod gates;
mod lifecycle;
mod notifications;
mod overlap;
mod plans;
mod reuse;
mod scheduling;
