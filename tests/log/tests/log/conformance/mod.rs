//! What every back end must do alike.

mod aggregates;
mod changed_aggregates;
mod commands;
mod commits;
mod compaction;
mod damage;
mod erasure;
mod extras;
mod index;
mod packing;
mod passing_over;
mod reads;
mod seals;
mod snapshots;
mod transactions;
