package hostcore

import "sync"

// changeCounts has the changes since the State was opened, by the id of the user whose data they changed. Those of
// shared data and of settings are under "".
type changeCounts struct {
	mu     sync.Mutex
	byUser map[string]uint64
}

func (c *changeCounts) add(userID string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byUser == nil {
		c.byUser = map[string]uint64{}
	}
	c.byUser[userID]++
}

func (c *changeCounts) forget(userID string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.byUser, userID)
}

// ChangesFor differs after each change of the settings, of shared data, and of this user's data, but not of another's.
func (s *State) ChangesFor(userID string) uint64 {
	if s.Shared != nil {
		return s.sharedChanges(userID)
	}
	s.changes.mu.Lock()
	defer s.changes.mu.Unlock()
	return s.changes.byUser[""] + s.changes.byUser[userID]
}
