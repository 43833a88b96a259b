//! Checks of the templates as they are written, and of what they do once deployed to ministack.

mod filters;
mod monitoring;
mod on_ministack;
mod permissions;
mod postgres;
mod rehearsal;
mod roles;
mod template;
mod variants;
mod wiring;
