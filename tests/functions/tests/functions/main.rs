//! The Lambda functions, through the real SDK clients, against the embedded services.

mod lambda_api;
mod payloads;
mod world;

mod agreement;
mod api;
mod backfill;
mod connections;
mod costs;
mod dead_letters;
mod fixtures;
mod metrics;
mod ordered;
mod other_writers;
mod parsing;
mod postgres;
mod processes;
mod projecting;
mod properties;
mod publishing;
mod setup;
mod start_up;
mod subscribing;
