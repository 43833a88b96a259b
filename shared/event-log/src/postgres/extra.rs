//! The caller's own statements in a commit.

use tokio_postgres::types::ToSql;

use super::session::Session;
use crate::commit::extra::{self, Statement, Write};
use crate::{Details, Error, Extra};

impl Extra {
    /// For a `PostgresLog`: one statement, with values for its `$1`, `$2` and so on. Its condition
    /// fails if it touches or yields no row, or if it violates a constraint.
    ///
    /// It runs inside the commit's transaction, which it must not end.
    pub fn sql(statement: impl Into<String>, params: Vec<Box<dyn ToSql + Send + Sync>>) -> Self {
        let (sql, params) = (statement.into(), params.into());
        Self {
            bytes: sql.len(),
            write: Write::Sql(Statement { sql, params }),
        }
    }
}

pub(super) fn statements(extras: &[Extra]) -> Result<Vec<&Statement>, Error> {
    extra::all_for("PostgreSQL", extras, |write| match write {
        Write::Sql(statement) => Some(statement),
        _ => None,
    })
}

pub(super) async fn run(session: &Session<'_>, statements: &[&Statement]) -> Result<(), Error> {
    for (index, Statement { sql, params }) in statements.iter().enumerate() {
        let params: Vec<_> = params.iter().map(|p| &**p as &(dyn ToSql + Sync)).collect();
        match session.takes_effect(sql, &params).await {
            Ok(true) => {}
            Ok(false) => return Err(extra::failed(index)),
            Err(error) => {
                let error =
                    error.noting(&format!("in extra write {index}, so nothing was written"));
                return Err(error.with_details(Details::Extra { index }));
            }
        }
    }
    Ok(())
}
