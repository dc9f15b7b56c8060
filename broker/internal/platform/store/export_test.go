package store

// Migrations lets a test stand in for a later release.
var Migrations = &migrations
