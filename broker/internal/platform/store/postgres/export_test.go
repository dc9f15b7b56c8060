package postgres

import "time"

// SetPatience shortens the wait for a database that is away.
func (s *Store) SetPatience(patience time.Duration) { s.patience = patience }
