//! How views come and go with the builds.

use foldstream_lambda::{Projector, Setup};
use foldstream_projection::{Change, Projection, Source};
use foldstream_shop::{ParcelEvent, ParcelPosition, parcel_position};

use super::*;
use crate::lambda_api::LambdaApi;

fn parcels(name: &str, version: u32) -> Projection<ParcelPosition> {
    let scans = Source::new(|_, _: &ParcelEvent, _| {
        Ok(Change::put(ParcelPosition {
            parcel_id: "p".into(),
            place: "York".into(),
        }))
    });
    Projection::new(name, version).source(scans)
}

fn mirroring(name: &str, version: u32) -> Application {
    Application::new()
        .projector(parcels(name, version))
        .mirror(name)
}

#[test]
fn what_cannot_be_mirrored_is_refused_before_it_runs() {
    let expiring = parcels("p", 1).expire_tombstones(Duration::from_secs(30 * 86_400));
    let twins = mirroring("a-b", 1).projector(parcels("A.b", 1));
    for (application, why) in [
        (
            Application::new().projector(expiring).mirror("p"),
            "its tombstones expire",
        ),
        (twins.clone().mirror("A.b"), "has the view a_b_v1 already"),
        (
            twins.clone().mirror_as("A.b", "x; DROP"),
            "cannot name a view",
        ),
        (mirroring(&"n".repeat(61), 1), "cannot name a view"),
        (mirroring("p", 1).mirror("p@2"), "no such projection"),
    ] {
        let error = application.validate().unwrap_err().to_string();
        assert!(error.contains(why), "{error}");
    }
    twins.mirror_as("A.b", "other").validate().unwrap();
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn the_tables_are_as_a_later_release_expects_them() {
    let mut site = Site::new().await;
    let records = site.fold(&[scan("p#1", 1, "York")]).await;
    site.deliver(&records).await;
    let stored = "SELECT convert_from(item, 'UTF8'), projection, version, key, revision, data, fault FROM foldstream_rows;
        SELECT name, projection, version, is_loaded FROM foldstream_views WHERE name LIKE 'parcel%';
        SELECT * FROM parcel_position_v1";
    assert_eq!(
        site.database.run(stored).await,
        [
            r#"row#parcel-position#1#p%231|parcel-position|1|p#1|1|{"place": "York", "parcelId": "p#1"}|null"#,
            "parcel_position_v1|parcel-position|1|f",
            r#"p#1|{"place": "York", "parcelId": "p#1"}"#,
        ]
    );
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn a_name_that_another_projection_or_the_user_has_is_not_taken() {
    let site = Site::new().await;
    site.database.run("CREATE VIEW mine_v1 AS SELECT 1").await;
    let prepare = async |name| {
        MirrorCopy::open(&mirroring(name, 1), &site.world.wiring())
            .await?
            .prepare(|_| true)
            .await
    };
    prepare("a-b").await.unwrap();
    for (name, why) in [("a.b", "is that of a-b@1"), ("mine", "already exists")] {
        let error = prepare(name).await.unwrap_err().to_string();
        assert!(error.contains(why), "{error}");
    }
    assert_eq!(site.database.run("TABLE mine_v1").await, ["1"]);
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn a_version_is_copied_by_any_build_until_it_is_dropped_and_then_its_view_goes() {
    let mut site = Site::new().await;
    let first = Application::new()
        .projector(parcel_position())
        .mirror("parcel-position");
    prepare(&first, &site.world.wiring()).await.unwrap();
    let projector = Projector::new(first.clone(), Feed::Projector, &site.world.wiring())
        .await
        .unwrap();
    let scans = stream_batch(&[scan("a", 1, "York"), scan("b", 1, "Hull")]);
    assert_eq!(failures(projector.handle(&scans, deadline()).await), NONE);
    let records = site.stream.take_records().unwrap();

    let second = mirroring("parcel-position", 2);
    let mirror = site.mirror(second.clone()).await;
    let deliver = async |records: &[Value]| {
        assert_eq!(
            failures(mirror.handle(&batch(records.to_vec()), deadline()).await),
            NONE
        );
    };
    deliver(&records).await;
    site.assert_equal(2).await;

    prepare(&second, &site.world.wiring()).await.unwrap();
    let engine = site.world.wiring().engine(second).await.unwrap();
    engine
        .drop_version(&first.find("parcel-position").unwrap(), &|_| ())
        .await
        .unwrap();
    deliver(&site.stream.take_records().unwrap()).await;
    deliver(&records).await;
    assert_eq!(site.view_names().await, ["parcel_position_v2"]);
    assert_eq!(site.database.run("TABLE foldstream_rows").await, NONE);
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn a_deploy_asks_for_a_load_whenever_the_mirror_may_have_missed_a_row() {
    let (mut site, api) = (Site::new().await, LambdaApi::start().await);
    let wiring = site.world.wiring();
    let asks = async |old_url: Option<&str>| {
        let mut request = api.resource_request("Update");
        request["ResourceProperties"] = json!({"MirrorDatabaseUrl": "url"});
        request["OldResourceProperties"] = json!({"MirrorDatabaseUrl": old_url});
        let answer = Setup::new(application(), &wiring)
            .handle(&request.to_string(), deadline())
            .await
            .unwrap();
        assert_eq!(answer["Status"], "SUCCESS", "{answer}");
        answer["Reason"].as_str().unwrap().contains("mirror --load")
    };
    assert!(!asks(None).await, "an empty table needs no load");
    site.fold(&[scan("a", 1, "York")]).await;
    assert!(!asks(Some("url")).await);
    assert!(asks(None).await, "it was turned off and on again");
    assert!(asks(Some("url")).await);
    site.copy()
        .await
        .load(&application().mirrored_views().unwrap(), |_| ())
        .await
        .unwrap();
    assert!(!asks(Some("url")).await);
}
