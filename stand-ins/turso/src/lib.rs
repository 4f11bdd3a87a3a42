//! The part of Turso's interface that CubeCL's kernel cache calls, on SQLite, whose files and SQL
//! are the same. Turso itself would add over a hundred crates to the build.

use std::io::ErrorKind;
use std::ops::Deref;
use std::time::Duration;

use rusqlite::types::{FromSql, Value};
use rusqlite::{ErrorCode, OpenFlags, Params};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Error(String),
    #[error("{0}")]
    Busy(String),
    #[error("{0}")]
    BusySnapshot(String),
    #[error("{0}")]
    NotAdb(String),
    #[error("{0}")]
    Corrupt(String),
    #[error("{1}: {0}")]
    IoError(ErrorKind, &'static str),
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        (match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseBusy) => Self::Busy,
            Some(ErrorCode::NotADatabase) => Self::NotAdb,
            Some(ErrorCode::DatabaseCorrupt) => Self::Corrupt,
            _ => Self::Error,
        })(error.to_string())
    }
}

type Result<T> = std::result::Result<T, Error>;

pub struct Builder(Database);

impl Builder {
    pub fn new_local(path: &str) -> Self {
        Self(Database { path: path.into(), read_only: false })
    }

    /// SQLite always lets processes share a file.
    pub fn experimental_multiprocess_wal(self, _on: bool) -> Self {
        self
    }

    /// SQLite always has `VACUUM`.
    pub fn experimental_vacuum(self, _on: bool) -> Self {
        self
    }

    pub fn read_only(self, read_only: bool) -> Self {
        Self(Database { read_only, ..self.0 })
    }

    pub async fn build(self) -> Result<Database> {
        self.0.connect().map(|_| self.0)
    }
}

#[derive(Clone, Debug)]
pub struct Database {
    path: String,
    read_only: bool,
}

impl Database {
    pub fn connect(&self) -> Result<Connection> {
        let flags = match self.read_only {
            true => OpenFlags::SQLITE_OPEN_READ_ONLY,
            false => OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE,
        };
        Ok(Connection(rusqlite::Connection::open_with_flags(&self.path, flags)?))
    }
}

#[derive(Debug)]
pub struct Connection(rusqlite::Connection);

impl Connection {
    pub fn busy_timeout(&self, patience: Duration) -> Result<()> {
        Ok(self.0.busy_timeout(patience)?)
    }

    pub async fn execute(&self, sql: impl AsRef<str>, values: impl Params) -> Result<u64> {
        Ok(self.0.execute(sql.as_ref(), values)? as u64)
    }

    pub async fn query(&self, sql: impl AsRef<str>, values: impl Params) -> Result<Rows> {
        let mut statement = self.0.prepare(sql.as_ref())?;
        let columns = statement.column_count();
        let rows = statement.query_map(values, |row| {
            (0..columns).map(|column| row.get(column)).collect::<rusqlite::Result<_>>().map(Row)
        })?;
        Ok(Rows(rows.collect::<rusqlite::Result<Vec<_>>>()?.into_iter()))
    }

    pub async fn pragma_query(
        &self,
        pragma: &str,
        mut visit: impl FnMut(&Row) -> Result<()>,
    ) -> Result<()> {
        self.query(format!("PRAGMA {pragma}"), ()).await?.0.try_for_each(|row| visit(&row))
    }

    pub async fn transaction_with_behavior(
        &mut self,
        _behavior: transaction::TransactionBehavior,
    ) -> Result<Transaction<'_>> {
        self.0.execute_batch("BEGIN IMMEDIATE")?;
        Ok(Transaction(self))
    }
}

pub mod transaction {
    pub enum TransactionBehavior {
        Immediate,
    }
}

/// Rolls back when dropped.
pub struct Transaction<'a>(&'a Connection);

impl Transaction<'_> {
    pub async fn commit(self) -> Result<()> {
        Ok(self.0.0.execute_batch("COMMIT")?)
    }
}

impl Deref for Transaction<'_> {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        self.0
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        if !self.0.0.is_autocommit() {
            self.0.0.execute_batch("ROLLBACK").ok();
        }
    }
}

pub struct Rows(std::vec::IntoIter<Row>);

impl Rows {
    pub async fn next(&mut self) -> Result<Option<Row>> {
        Ok(self.0.next())
    }
}

pub struct Row(Vec<Value>);

impl Row {
    pub fn get<T: FromSql>(&self, column: usize) -> Result<T> {
        T::column_result((&self.0[column]).into()).map_err(|error| Error::Error(error.to_string()))
    }
}
