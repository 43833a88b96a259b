//! Writing to streams. An append becomes a transaction, which is checked to give a plan, whose
//! actions must fit the budget. Every back end stores such a plan.

pub(crate) mod action;
pub(crate) mod append;
pub(crate) mod budget;
pub(crate) mod extra;
pub(crate) mod once;
pub(crate) mod plan;
pub(crate) mod transaction;
pub(crate) mod writes;
