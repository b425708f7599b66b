//! `idemctl`, run as its users run it, against real Envoy and real Redis.

#![cfg(feature = "cli")]

extern crate support;

mod add;
mod add_configs;
mod add_policies;
mod add_settings;
mod changes;
mod check;
mod check_exposure;
mod check_headers;
mod check_identity;
mod check_istio;
mod check_marks;
mod check_service;
mod check_spelling;
mod check_wiring;
mod connections;
mod discovery;
mod doctor;
mod drain;
mod failover;
mod files;
mod kubernetes;
mod lookups;
mod namespaces;
mod ordinary;
mod records;
mod retries;
mod settle;
mod tool;
mod tracing;
mod usage;
mod walk;
