//! The projection engine, used as an application would use it: on the embedded DynamoDB, SQS, SNS
//! and EventBridge where they matter, and on the in-memory stores where they do not.

mod adoption;
mod bad_days;
mod changes;
mod cost;
mod damage;
mod declarations;
mod decoding;
mod dispatch;
mod erasing;
mod explaining;
mod faults;
mod folding;
mod format;
mod history;
mod jobs;
mod leases;
mod outbox;
mod parking;
mod publishing;
mod react;
mod reading;
mod rereading;
mod scale;
mod stores;
mod till;
mod verifying;
mod world;
