PRAGMA user_version = 1;
CREATE TABLE files (stem BLOB PRIMARY KEY, source BLOB, stamp TEXT, target BLOB, run INTEGER);
INSERT INTO files VALUES (CAST('images/train/a' AS BLOB), CAST('{source}/images/train/a.bmp' AS BLOB), 'ef89ec9eea07519b', CAST('images/train/a.jpg' AS BLOB), 1798196645994429963);
INSERT INTO files VALUES (CAST('images/val/a' AS BLOB), CAST('{source}/images/val/a.bmp' AS BLOB), 'ef89ec9eea07519b', CAST('images/val/a.jpg' AS BLOB), 1798196645994429963);
