/* List the GPUs that ROCr shows this process, in its order.
 * Exit 0, even with no GPU; exit 1 if the runtime does not start. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>

#define CHECK(call)                                                        \
	do {                                                               \
		int status_ = (call);                                      \
		if (status_) {                                             \
			fprintf(stderr, "%s: error %d\n", #call, status_); \
			exit(1);                                           \
		}                                                          \
	} while (0)

static FILE *node_file(int node, const char *name)
{
	char path[96];

	snprintf(path, sizeof path, "/sys/devices/virtual/kfd/kfd/topology/nodes/%d/%s", node, name);
	return fopen(path, "r");
}

/* ROCr does not report the render minor, and its node ids are renumbered when
 * a GPU is skipped. The KFD gpu_id that it does report is a stable key. */
static int render_minor(uint32_t gpu_id)
{
	FILE *file;

	for (int node = 0; (file = node_file(node, "gpu_id")); node++) {
		unsigned id;
		int minor = -1, match = fscanf(file, "%u", &id) == 1 && id == gpu_id;
		char line[128];

		fclose(file);
		if (!match || !(file = node_file(node, "properties")))
			continue;
		while (fgets(line, sizeof line, file))
			sscanf(line, "drm_render_minor %d", &minor);
		fclose(file);
		return minor;
	}
	return -1;
}

/* Prints: ORDINAL renderDMINOR DOMAIN:BUS:DEVICE.FUNCTION UUID ISA */
static void print_agent(int ordinal, hsa_agent_t agent)
{
	uint32_t gpu_id, domain, bdf;
	char uuid[64] = "", isa[64] = "";

	CHECK(hsa_agent_get_info(agent, (hsa_agent_info_t)HSA_AMD_AGENT_INFO_DRIVER_UID, &gpu_id));
	CHECK(hsa_agent_get_info(agent, (hsa_agent_info_t)HSA_AMD_AGENT_INFO_DOMAIN, &domain));
	CHECK(hsa_agent_get_info(agent, (hsa_agent_info_t)HSA_AMD_AGENT_INFO_BDFID, &bdf));
	CHECK(hsa_agent_get_info(agent, (hsa_agent_info_t)HSA_AMD_AGENT_INFO_UUID, uuid));
	CHECK(hsa_agent_get_info(agent, HSA_AGENT_INFO_NAME, isa));
	printf("%d renderD%d %04x:%02x:%02x.%x %s %s\n", ordinal, render_minor(gpu_id), domain,
	       bdf >> 8 & 0xff, bdf >> 3 & 0x1f, bdf & 7, uuid, isa);
}

static hsa_status_t visit(hsa_agent_t agent, void *count)
{
	hsa_device_type_t type;

	CHECK(hsa_agent_get_info(agent, HSA_AGENT_INFO_DEVICE, &type));
	if (type == HSA_DEVICE_TYPE_GPU)
		print_agent((*(int *)count)++, agent);
	return HSA_STATUS_SUCCESS;
}

int main(void)
{
	int count = 0;

	CHECK(hsa_init());
	CHECK(hsa_iterate_agents(visit, &count));
	return 0;
}
