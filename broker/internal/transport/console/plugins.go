package console

import "net/http"

func (c *Console) showPlugins(v *request) error { return v.show("plugins.html", c.Plugins.List()) }

func (c *Console) showPlugin(v *request) error {
	info, err := c.Plugins.Info(v.PathValue("plugin"))
	if err != nil {
		return err
	}
	settings, err := c.settingsForm(v, info.Name)
	if err != nil {
		return err
	}
	return v.show("plugin.html", map[string]any{"Plugin": info, "Settings": settings})
}

func (c *Console) controlPlugin(v *request) error {
	action := v.PostFormValue("do")
	notice := map[string]string{
		"restart": "A new process has taken over.", "enable": "The plugin is enabled.",
		"disable": "The plugin is disabled, and keeps its data.",
	}[action]
	return v.again(v.change(http.MethodPost, route("plugins", v.PathValue("plugin"), action), nil), notice)
}

func (c *Console) removePlugin(v *request) error {
	return v.done(v.change(http.MethodDelete, route("plugins", v.PathValue("plugin")), nil), pluginsPath,
		"The plugin is removed. Its data waits for the next install.")
}
