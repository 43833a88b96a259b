//! What a stream holds, how that is encoded, and how it is read.

mod cause;
pub(crate) mod domain;
pub(crate) mod envelope;
pub(crate) mod erasure;
pub(crate) mod event;
pub(crate) mod item;
pub(crate) mod metadata;
pub(crate) mod naming;
pub(crate) mod packing;
pub(crate) mod read;
pub(crate) mod seal;
pub(crate) mod snapshot;
pub(crate) mod upcast;
