package postgres

import (
	"context"
	"time"
)

// SetOutageTimeout shortens the wait for a database that is away.
func (s *Store) SetOutageTimeout(outageTimeout time.Duration) { s.outageTimeout = outageTimeout }

// Explain returns what a request's caller gets for an error of the driver.
func Explain(err error) error { return new(connections).explain(context.Background(), time.Now(), err) }
