package testservers

// These pass between scripts/cluster and the tests that it runs.
const (
	// PostgresVariable has the URL of a server on which tests may make databases.
	PostgresVariable = "NEXUSD_TEST_POSTGRES"
	// BalancedVariable, if it is not empty, makes each end-to-end test's broker three behind HAProxy.
	BalancedVariable = "NEXUSD_TEST_BALANCED"
	// BalancedAttribute marks a test that has started such brokers.
	BalancedAttribute = "balanced"
	// OneBrokerAttribute has the reason why a test cannot run on them.
	OneBrokerAttribute = "one-broker"
)
