//! The Lambda functions, through the real SDK clients, against the embedded services.

mod database;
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
mod mirroring;
mod on_arm64;
mod ordered;
mod other_writers;
mod parsing;
mod postgres;
mod processes;
mod projecting;
mod properties;
mod publishing;
mod relaying;
mod setup;
mod start_up;
mod subscribing;
