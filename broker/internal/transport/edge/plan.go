package edge

import (
	"net/url"
)

// Plan is what Open would make of a Config.
type Plan struct {
	Listen []Address
	// Public is nil if the listener would decide it.
	Public *url.URL
}

// Address is a TCP address, and the flag that sets it.
type Address struct{ At, Flag string }

// Plan opens nothing.
func (c Config) Plan() (Plan, error) {
	s, err := c.settle()
	plan := Plan{[]Address{{s.Listen, "--listen"}}, s.public}
	if s.Domain != "" {
		plan.Listen = append(plan.Listen, Address{s.HTTPListen, "--http-listen"})
	}
	if s.Domain != "" && s.public == nil {
		plan.Public = origin("https", s.Domain, "")
	}
	return plan, err
}
