//! An aggregate's state as a snapshot, and whether a stored one can be trusted.

use serde_json::Value;

use crate::{Aggregate, Error, ErrorKind, Loaded, Snapshot, json};

pub(super) fn encode<A: Aggregate>(loaded: &Loaded<A>) -> Result<String, Error> {
    let refuse = |why| {
        let message = format!("cannot encode the snapshot: {why}");
        Error::new(ErrorKind::Snapshot, message).in_stream(&loaded.entity_id)
    };
    let text = json::to_text(&loaded.state).map_err(|error| refuse(json::describe(&error)))?;
    // One that does not read back could never stand in for compacted events.
    json::parse::<A>(&text).map_err(refuse)?;
    Ok(text)
}

/// The state, or why the snapshot may not hold the state that this build would get from its events.
pub(super) fn decode<A: Aggregate>(snapshot: &Snapshot) -> Result<A, String> {
    let (stored, own) = (snapshot.version(), A::SNAPSHOT_VERSION.max(1));
    if stored != own {
        return Err(format!(
            "it has version {stored}, and the aggregate has {own}"
        ));
    }
    let bytes = snapshot
        .unpacked()
        .map_err(|why| format!("it cannot be unpacked: {why}"))?;
    let text = str::from_utf8(&bytes).map_err(|why| why.to_string())?;
    let state = json::parse(text).map_err(|why| format!("it does not decode: {why}"))?;
    let again = json::to_text(&state).map_err(|error| json::describe(&error))?;
    let canonical = |text| json::parse(text).map(canonical);
    match again == text || canonical(&again)? == canonical(text)? {
        true => Ok(state),
        false => Err("it has other fields or values than the state that it decodes to".to_owned()),
    }
}

/// Takes out what two encodings of one state may differ in: the order of a hash set's members,
/// and whether another language writes a whole number with a fraction.
fn canonical(value: Value) -> Value {
    match value {
        Value::Array(members) => {
            let mut members: Vec<_> = members.into_iter().map(canonical).collect();
            members.sort_by_cached_key(Value::to_string);
            members.into()
        }
        Value::Object(mut fields) => {
            fields.sort_keys();
            fields
                .into_iter()
                .map(|(name, it)| (name, canonical(it)))
                .collect()
        }
        Value::Number(number) => {
            let whole = number.as_f64().filter(|_| number.is_f64());
            let whole = whole.and_then(|it| it.to_string().parse::<i64>().ok());
            whole.map_or(number.into(), Value::from)
        }
        other => other,
    }
}
