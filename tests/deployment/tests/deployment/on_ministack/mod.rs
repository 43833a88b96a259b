//! Deploys the last `sam build` to ministack, which runs the real binaries, and follows events.
//!
//! The tests share one stack and run at once, so each uses entity ids of its own, and only one
//! causes effects, only one captures payments and only one scans parcels.

mod adoption;
mod aws;
mod cargo_lambda;
mod change;
mod consumers;
mod events;
mod invoices;
mod lifecycle;
mod postgres;
mod stack;
mod upgrading;
