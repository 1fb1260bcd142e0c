//! Seeing which code an attempt is about to run.

use gpuyard_api::invocation::Context;
use gpuyard_api::order::Order;
use gpuyard_core::job::FoundCode;

use crate::formats::attempt::Record;
use crate::helpers::code::{Checkout, WorkingCopy};

/// Records how its checkout stands, or unpacks its snapshot. An error says why it can't start.
pub fn prepare(
    order: &Order,
    context: Option<&Context>,
    record: &mut Record,
) -> Result<Option<WorkingCopy>, String> {
    let Some(code) = &order.code else { return Ok(None) };
    let Some((archive, revision)) = code.snapshot.as_ref().zip(code.revision.clone()) else {
        let environment =
            context.map(|context| context.pairs().map(|(name, value)| (name.into(), value.into())).collect());
        if let Ok(found) = Checkout::at(code.root.as_path(), environment).compare(code.revision.as_ref()) {
            record.found_code(found);
        }
        return Ok(None);
    };
    // Ids repeat between a user's own daemon and the service.
    let name = format!("job-{}-{:04x}", order.job, order.uuid.unwrap_or_default().as_u128() & 0xffff);
    let copy = WorkingCopy::make(archive.as_path(), code.root.as_path(), &name).map_err(|error| {
        format!("can't unpack its snapshot {}: {error}; submit it again", archive.lossy())
    })?;
    record.found_code(FoundCode { revision, has_changed: false });
    Ok(Some(copy))
}
