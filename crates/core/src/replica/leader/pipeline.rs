//! A leader's batches on their way from its log to its rows.

use std::sync::Arc;

use crate::model::Table;
use crate::replica::leadership::Leadership;
use crate::replica::open_rows::OpenRows;
use crate::replica::store::Store;
use crate::rows::Pending;

pub struct Pipeline<S: Store> {
    pub table: Arc<Table>,
    pub rules: Leadership,
    pub pending: Pending<S::Permit>,
    /// They have always been applied up to the high watermark. A log table has none.
    pub rows: Option<OpenRows<S>>,
}
