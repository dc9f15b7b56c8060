package authz

// ForPlugin returns the scope that judges a plugin's tools and permissions.
func (s *Scope) ForPlugin(perUser bool) *Scope {
	if perUser {
		return s.Private()
	}
	return s
}

// PluginAccess returns how far the actor's user reaches a plugin's routes, pages and commands: in person, or through a
// node or a credential that the plugin issued.
func (a Actor) PluginAccess(plugin string, perUser bool) Level {
	full := FullScope().Within(a.User, a.Delegated)
	return full.ForPlugin(perUser).PluginAccess(plugin, "")
}

// PluginPermissions returns those of a plugin's permissions, each as PLUGIN.NAME, that the actor's user has in person.
func (a Actor) PluginPermissions(all []string, perUser bool) []string {
	within := Scope{Permissions: all}.Within(a.User, a.Delegated)
	return within.ForPlugin(perUser).Permissions
}
