//! The event log's tests: one suite for every back end, each database's own failures, evt's
//! vectors, and evt's Rust crate as a peer.

#[macro_use]
mod store;

mod codec;
mod conformance;
mod domain;
mod dynamodb;
mod fixtures;
mod interop;
mod postgres;
mod rekey;
mod sample;
