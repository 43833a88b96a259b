//! Reading rows.

use foldstream_log::{Position, Sequence};
use foldstream_projection::Placement::InRow;
use foldstream_projection::{ErrorKind, IndexKey, IndexQuery, Projection, Rows, Slot};

use crate::till::{FAILS, PLACEMENTS, Takings, closed, rang, ringing};
use crate::world::{World, deliver, event};

fn indexed(world: &World) -> Projection<Takings> {
    let by_total =
        |row: &Takings| (row.total > 0).then(|| IndexKey::new("all#", format!("{:02}", row.total)));
    world
        .bug
        .quiet(InRow)
        .index("by-total", Slot::Second, by_total)
}

async fn totals(rows: &Rows<Takings>, query: IndexQuery) -> Vec<i64> {
    let (mut found, mut cursor) = (Vec::new(), None);
    loop {
        let page = rows
            .query(query.clone().limit(2).after(cursor))
            .await
            .unwrap();
        assert!(page.rows.len() <= 2);
        found.extend(page.rows.iter().map(|stored| stored.row.total));
        cursor = page.cursor;
        if cursor.is_none() {
            return found;
        }
    }
}

#[tokio::test]
async fn a_batch_get_answers_in_order_and_shows_no_tombstone() {
    let world = World::dynamo().await;
    let events = world
        .append(
            "t",
            &[rang("a", 1), rang("b", 2), rang("gone", 3), closed("gone")],
        )
        .await;
    deliver(&world.engine(world.bug.quiet(InRow)), &events).await;
    let rows = Rows::new(world.bug.quiet(InRow), world.views.clone());
    let found = rows
        .get_many(&["b", "gone", "a", "never"].repeat(30))
        .await
        .unwrap();
    let totals = Vec::from_iter(found.into_iter().map(|stored| Some(stored?.row.total)));
    assert_eq!(totals, [Some(2), None, Some(1), None].repeat(30));
    assert_eq!(
        rows.get("").await.unwrap_err().kind(),
        ErrorKind::InvalidArgument
    );
}

#[tokio::test]
async fn an_index_is_read_in_pages_without_tombstones_or_other_versions() {
    for world in [World::memory(), World::dynamo().await] {
        let mut history = Vec::from([12, 3, 25, 0, 11, 7, 19].map(|n| rang(&format!("r{n}"), n)));
        history.push(closed("r19"));
        let rival = Projection::new("takings", 2)
            .source(world.bug.source())
            .index("by-total", Slot::Second, |_| {
                Some(IndexKey::new("all#", ""))
            });
        let engine = world.build(
            world
                .application()
                .projector(indexed(&world))
                .projector(rival),
        );
        deliver(&engine, &world.append("t", &history).await).await;
        let rows = Rows::new(indexed(&world), world.views.clone());
        let all = || IndexQuery::new("by-total", "all#");
        assert_eq!(totals(&rows, all()).await, [3, 7, 11, 12, 25]);
        assert_eq!(
            totals(&rows, all().descending().between("07", "12")).await,
            [12, 11, 7]
        );
        assert_eq!(totals(&rows, all().prefix("1")).await, [11, 12]);
        assert!(totals(&rows, all().between("12", "07")).await.is_empty());
    }
}

#[tokio::test]
async fn an_unknown_index_and_a_foreign_cursor_are_refused() {
    let world = World::memory();
    deliver(
        &world.engine(indexed(&world)),
        &[event("t", 1, &rang("r", 1))],
    )
    .await;
    let rows = Rows::new(indexed(&world), world.views.clone());
    let cursor = rows
        .query(IndexQuery::new("by-total", "all#").limit(1))
        .await
        .unwrap()
        .cursor;
    for query in [
        IndexQuery::new("by-colour", "all#"),
        IndexQuery::new("by-total", "other").after(cursor),
        IndexQuery::new("by-total", "all#").after(Some("garbage".into())),
    ] {
        assert_eq!(
            rows.query(query).await.unwrap_err().kind(),
            ErrorKind::InvalidArgument
        );
    }
}

#[tokio::test]
async fn a_read_at_a_position_is_at_least_that_new_and_writes_nothing() {
    for placement in PLACEMENTS {
        let world = World::dynamo().await;
        let engine = world.engine(world.bug.loud(placement));
        let rows = Rows::new(world.bug.loud(placement), world.views.clone());
        let history = [
            rang("r", 1),
            rang("r", 2),
            rang("other", 50),
            ringing("r", 4, 1),
            closed("r"),
            rang("r", FAILS),
        ];
        deliver(&engine, &world.append("t", &history).await[..2]).await;
        let at = async |sequence| {
            let read = rows
                .get_at_least("r", &Position::new("t", Sequence::new(sequence)), &engine)
                .await;
            read.map(|stored| Some(stored?.row.total))
                .map_err(|error| error.kind())
        };
        assert_eq!(
            [at(1).await, at(4).await, at(5).await],
            [Ok(Some(3)), Ok(Some(7)), Ok(None)]
        );
        assert_eq!(
            [at(6).await, at(7).await],
            [Err(ErrorKind::Unfoldable), Err(ErrorKind::InvalidArgument)]
        );
        assert_eq!(
            (world.total(placement, "r").await, world.sent()),
            (Some(3), vec![])
        );
    }
}
